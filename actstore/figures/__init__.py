"""Holds what analyses share for drawing figures and tables of text. Matplotlib is imported only when needed."""

__all__: list[str] = []
