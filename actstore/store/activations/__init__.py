"""A stored model: its plan, the shards that hold its activations, and the records that say which are finished."""
