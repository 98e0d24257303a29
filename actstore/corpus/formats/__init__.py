"""The readers of file formats, which `detection.py` lists.

A format with a fixed layout, such as CoNLL-U, is read straight into a corpus. A table is first read into a
`UserTable`, whatever its format, and `layouts.py` then works out what its columns mean.
"""
