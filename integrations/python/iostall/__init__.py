"""Tells the iostall watchdog what a job is doing.

Outside a watched job every function does nothing. A mistake in an argument raises ValueError. If the site refuses a
request, or the daemon does not answer, there is a RuntimeWarning and the program goes on.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import time
from datetime import timedelta
from typing import Any, Callable, Iterator, Sequence, TypeVar, Union

from ._daemon import ask

__all__ = ["paused", "ping", "set", "status"]

Duration = Union[str, float, timedelta]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The daemon takes names of 64 bytes.
_LABEL_BYTES = 40
# The daemon allows more than this for the age of a job's last progress, so a dropped ping cannot matter.
_PING_SPACING = 0.02
_last_ping = float("-inf")


def ping() -> None:
    """Count as progress, for work that the kernel cannot see. It is cheap enough to call in every step."""
    global _last_ping
    now = time.monotonic()
    if now - _last_ping >= _PING_SPACING:
        _last_ping = now
        ask({"request": "ping"})


def paused(duration: Duration, name: str | None = None) -> Pause:
    """Stop the job's clock until the block ends, and for at most `duration`, such as "2h" or a number of seconds.

    Blocks nest, and overlap across threads and processes: the clock runs again when the last has ended. `name` labels
    the pause in messages. It also works as a decorator of a plain function.
    """
    if not isinstance(duration, (str, int, float, timedelta)):
        raise ValueError('paused() takes a duration, as in paused("2h")')
    return Pause(duration, name or "python")


class Pause:
    """What `paused` returns."""

    def __init__(self, duration: Duration, label: str) -> None:
        self._arguments = (duration, label)
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        block = _pause(*self._arguments)
        block.__enter__()
        self._blocks.append(block)

    def __exit__(self, *_: object) -> None:
        self._blocks.pop(0).__exit__(None, None, None)

    def __call__(self, function: _Function) -> _Function:
        kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(is_kind(function) for is_kind in kinds):
            raise ValueError("this function returns before its work begins: use `with paused(...)` inside it")
        return _pause(*self._arguments)(function)


@contextlib.contextmanager
def _pause(duration: Duration, label: str) -> Iterator[None]:
    # With a shared name, the first rank to finish would end the others' pause. Not `random`, which ranks seed alike.
    name = f"{label.encode()[:_LABEL_BYTES].decode(errors='ignore')}-{os.urandom(8).hex()}"
    owner = os.getpid()
    is_paused = ask({"request": "pause", "seconds": _plain(duration), "name": name}) is not None
    try:
        yield
    finally:
        # A child that was forked inside the block must not end its parent's pause.
        if is_paused and os.getpid() == owner:
            ask({"request": "resume", "name": name})


def set(**policy: Duration | bool | Sequence[str] | None) -> None:
    """Change the policy of the innermost job, as in set(timeout="3h", on_busy="report"). None stands for "none".

    In a job on several nodes, one call changes it on all.
    """
    ask({"request": "set", "policy": {key: _plain(value) for key, value in policy.items()}})


def status() -> dict[str, Any] | None:
    """Return the innermost job's fields, as `iostall status --json` gives them, or None outside a watched job."""
    reply = ask({"request": "here"})
    return next(iter(reply["jobs"]), None) if reply else None


def _plain(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return "none" if value is None else value
