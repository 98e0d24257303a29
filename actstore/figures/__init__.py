"""What analyses draw their figures and tables of text with. Matplotlib is loaded only once a figure is made."""

__all__: list[str] = []
