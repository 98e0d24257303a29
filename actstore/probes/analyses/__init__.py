"""A module for each analysis of a store. `actstore/registry.py` lists them."""
