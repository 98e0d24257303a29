"""A saved probe at work: on arrays, and on a corpus's examples."""
