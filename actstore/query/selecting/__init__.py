"""Turns a choice of models, layers, units and a `where` filter into the numbers of stored rows. It reads no vectors."""
