"""Estimates the memory that a model needs, and plans where to put it, before any weight is loaded."""
