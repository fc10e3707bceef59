"""Holds a pod's requests until they can be delivered: a container starts before its node's daemon hears of it."""

from __future__ import annotations

import atexit
import os
import threading
import time
import warnings
from typing import Any, Callable

_RETRY_SECONDS = 0.5
# For the daemon to hear of a new container, or to restart.
_PATIENCE_SECONDS = 30
_START_TIME_FIELD = 19


def _age_of_container() -> float:
    try:
        with open("/proc/1/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[_START_TIME_FIELD])
    except OSError:
        return float("inf")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


class UndeliveredError(Exception):
    """The request has had no effect, and may have one later."""


class Backlog:
    """The caller waits while the daemon is likely to appear, since a thread cannot deliver once its process has ended
    or while a C function holds the GIL. After that a thread goes on trying, and the caller of an unwatched pod is free.
    """

    def __init__(self, deliver: Callable[[dict[str, Any]], object]) -> None:
        self._deliver = deliver
        self._is_watched = False
        self._start_afresh()
        atexit.register(self._warn_of_lost_set)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._requests: list[dict[str, Any]] = []
        self._is_retrying = False

    def submit(self, request: dict[str, Any]) -> None:
        """Take a pause, a resume or a set."""
        with self._lock:
            self._add(request)
            self._flush()
            if not self._requests or self._is_retrying:
                return
            deadline = time.monotonic() + _PATIENCE_SECONDS - (0 if self._is_watched else _age_of_container())
            while self._requests and time.monotonic() < deadline:
                time.sleep(_RETRY_SECONDS)
                self._flush()
            if self._requests:
                self._is_retrying = True
                threading.Thread(target=self._retry, name="iostall", daemon=True).start()

    def _add(self, request: dict[str, Any]) -> None:
        """Keep the list short, since in a pod that is not watched nothing is ever delivered."""
        for earlier in self._requests:
            if request["request"] == "resume" and earlier.get("name") == request["name"]:
                self._requests.remove(earlier)
                return
            if request["request"] == earlier["request"] == "set" and set(earlier["policy"]) == set(request["policy"]):
                self._requests.remove(earlier)
                break
        self._requests.append(request)

    def _flush(self) -> None:
        for _ in range(len(self._requests)):
            request = self._requests.pop(0)
            try:
                self._deliver(request)
                self._is_watched = True
            except UndeliveredError:
                self._requests.append(request)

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

    def _warn_of_lost_set(self) -> None:
        if any(request["request"] == "set" for request in self._requests.copy()):
            warnings.warn("iostall: set had no effect, because the pod is not watched", RuntimeWarning, stacklevel=1)
