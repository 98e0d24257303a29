"""Builds the lazy xarray array that `Store.select` returns, and exports or projects it."""
