"""Means, scatter matrices and principal components of a layer, computed without holding all its rows."""
