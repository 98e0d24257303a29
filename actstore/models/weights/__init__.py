"""Loads a checkpoint's config, tokenizer, weights and adapter, hashes the weights, and notices a changed model."""
