"""Shows how far a pass over the data is: a bar on a terminal, a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LINE_EVERY = 15.0


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Spells out control characters, which would otherwise steer the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


@contextmanager
def progress(label: str, total: int, quiet_below: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function, safe in any thread, that takes the number of further bytes done."""
    if total < quiet_below:
        yield lambda more: None
    elif sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.BarColumn(),
            bars.DownloadColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
        )
        with bars.Progress(label, *columns, console=Console(stderr=True)) as bar:
            task = bar.add_task(label, total=total)
            yield lambda more: bar.advance(task, more)
    else:
        lock, done, shown = threading.Lock(), 0, time.monotonic()

        def advance(more: int) -> None:
            nonlocal done, shown
            with lock:
                done += more
                if time.monotonic() - shown >= LINE_EVERY:
                    shown = time.monotonic()
                    say(f"{label}: {done / max(total, 1):.0%}")

        say(f"{label} ({total / 1e6:,.1f} MB)")
        yield advance
