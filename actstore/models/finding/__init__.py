"""Turns a model's name into checkpoints, on disk or on the Hugging Face Hub, and into its label in a store."""
