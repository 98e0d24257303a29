"""Writes a store from part of one, or from several, without a model."""
