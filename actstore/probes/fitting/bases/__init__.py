"""The base classes of analyses, which plan the results of a call and give each one a cache key."""
