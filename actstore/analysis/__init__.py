"""What every analysis declares, and the driver that runs one into a results folder."""

__all__: list[str] = []
