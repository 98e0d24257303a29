"""Describes a model without loading its weights: its shape, its layers and its class in transformers."""
