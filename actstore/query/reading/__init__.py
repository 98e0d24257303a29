"""Reads selected rows' vectors with bounded memory: in blocks for probes, and in shuffled batches for training."""
