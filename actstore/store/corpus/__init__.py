"""The stored corpus: its manifest, the Parquet tables of its segments, and how new tables get into a store."""
