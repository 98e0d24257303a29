"""Makes the progress bars that long commands show on stderr."""

import sys

from tqdm import tqdm


def progress_bar(description: str, total: int, unit: str) -> tqdm:
    """Return a bar that is live in a terminal, and writes only a line now and then to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(desc=description, total=total, unit=f" {unit}", mininterval=interval, maxinterval=60, smoothing=0)
