"""Progress bars on stderr."""

import sys

from tqdm import tqdm


def progress_bar(description: str, total: int, unit: str) -> tqdm:
    # A log file gets a line now and then; a terminal gets a live bar.
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(desc=description, total=total, unit=f" {unit}", mininterval=interval, maxinterval=60, smoothing=0)
