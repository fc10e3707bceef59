"""What the frameworks' jobs share. Each goes wrong if MODE is `hung`, and otherwise has a long silent phase."""

import os
import time

IS_HUNG = os.environ["MODE"] == "hung"
SILENCE = 2.3 * float(os.environ["TIMEOUT"])


def compute(seconds: float = SILENCE) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sorted(range(20_000), key=lambda number: number * 7919 % 1009)
