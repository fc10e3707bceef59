"""Holds a pod's requests until they can be delivered: a container starts before its node's daemon hears of it."""

from __future__ import annotations

import atexit
import os
import threading
import time
import warnings
from typing import Any, Callable

_RETRY_SECONDS = 1
# From its first request, for which a process that ends waits for the daemon to hear of its container.
_PATIENCE_SECONDS = 30


class UndeliveredError(Exception):
    """The request has had no effect, and may have one later."""


class Backlog:
    """Never keeps its caller waiting for the daemon to appear."""

    def __init__(self, deliver: Callable[[dict[str, Any]], object]) -> None:
        self._deliver = deliver
        self._start_afresh()
        atexit.register(self._finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._requests: list[dict[str, Any]] = []
        self._is_retrying = False
        self._patience_ends: float | None = None

    def submit(self, request: dict[str, Any]) -> None:
        """Take a pause, a resume or a set."""
        with self._lock:
            self._patience_ends = self._patience_ends or time.monotonic() + _PATIENCE_SECONDS
            self._add(request)
            self._flush()
            if self._requests and not self._is_retrying:
                self._is_retrying = True
                threading.Thread(target=self._retry, name="iostall", daemon=True).start()

    def _add(self, request: dict[str, Any]) -> None:
        """Keep the list short, since in a pod that is not watched nothing is ever delivered."""
        for earlier in self._requests:
            if request["request"] == "resume" and earlier.get("name") == request["name"]:
                self._requests.remove(earlier)
                return
            if request["request"] == earlier["request"] == "set":
                earlier["policy"].update(request["policy"])
                return
        self._requests.append(request)

    def _flush(self) -> None:
        for _ in range(len(self._requests)):
            request = self._requests.pop(0)
            try:
                self._deliver(request)
            except UndeliveredError:
                self._requests.append(request)

    def _finish(self) -> None:
        """A `set` is meant to outlast its process."""
        with self._lock:
            while any(request["request"] == "set" for request in self._requests):
                if time.monotonic() >= (self._patience_ends or 0):
                    warnings.warn("iostall: set had no effect: the pod is not watched", RuntimeWarning, stacklevel=1)
                    return
                time.sleep(_RETRY_SECONDS)
                self._flush()

    def _retry(self) -> None:
        while True:
            time.sleep(_RETRY_SECONDS)
            with self._lock:
                try:
                    self._flush()
                except ValueError as mistake:
                    warnings.warn(f"iostall: a request had no effect, because {mistake}", RuntimeWarning, stacklevel=1)
                self._is_retrying = bool(self._requests)
                if not self._is_retrying:
                    return
