"""Loads a checkpoint's config, tokenizer, weights and adapter, and hashes the weights."""
