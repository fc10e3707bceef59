"""One request to the daemon. Each has its own connection, so threads and forks share nothing."""

from __future__ import annotations

import json
import os
import re
import socket
import struct
import sys
import warnings
from typing import Any

from ._backlog import Backlog, UndeliveredError

_DEFAULT_SOCKET = "/run/iostall/iostall.sock"
# The daemon listens here in the network namespace of each pod that it watches.
_POD_SOCKET = "@iostall"
_TIMEOUT_SECONDS = 5
# Root, and root as it appears in a user namespace.
_DAEMONS_UIDS = (0, 65534)
# What an error says about the JSON, which the caller has not written.
_ABOUT_PROTOCOL = re.compile(r"^the request is malformed: |( at line \d+ column \d+)?\. Send one JSON object.*")


def ask(request: dict[str, object]) -> dict[str, Any] | None:
    """Return the reply, or None if the request has had no effect."""
    if sys.platform != "linux":
        return None
    if request["request"] in ("pause", "resume", "set") and _is_in_pod():
        _backlog.submit(request)
        return {}
    try:
        return _deliver(request)
    except UndeliveredError:
        return None


def _is_in_pod() -> bool:
    # What sshd starts has lost the variable.
    has_sign = "KUBERNETES_SERVICE_HOST" in os.environ or os.path.exists("/dev/termination-log")
    return has_sign and not os.environ.get("IOSTALL_SOCKET")


def _deliver(request: dict[str, object]) -> dict[str, Any] | None:
    line = json.dumps(request, allow_nan=False, default=_refuse).encode() + b"\n"
    try:
        reply = _exchange(line)
    except (FileNotFoundError, ConnectionRefusedError):
        if "IOSTALL_JOB" in os.environ:
            _warn(request, "the daemon is not running")
        raise UndeliveredError from None
    except (OSError, ValueError) as cause:
        _warn(request, f"the daemon does not answer ({cause})")
        raise UndeliveredError from None

    if reply.get("reply") != "error":
        for note in reply.get("notes", ()):
            warnings.warn(f"iostall: {note}", RuntimeWarning, stacklevel=4)
        return reply
    if reply["kind"] == "invalid" and request["request"] in ("pause", "set"):
        # The daemon checks a request before it looks for the job.
        if ask({"request": "here"}):
            raise ValueError(_ABOUT_PROTOCOL.sub("", reply["message"]))
    elif reply["kind"] == "no-job":
        raise UndeliveredError
    else:
        _warn(request, reply["message"])
        if reply["kind"] == "failed" or reply["message"].startswith("too many connections"):
            raise UndeliveredError
    return None


_backlog = Backlog(_deliver)


def _refuse(value: object) -> None:
    raise ValueError(f"iostall cannot use a {type(value).__name__} as a value")


def _exchange(line: bytes) -> dict[str, Any]:
    import fcntl  # Windows has none, and programs that call this package are written there too.

    path = os.environ.get("IOSTALL_SOCKET") or (_DEFAULT_SOCKET if os.path.exists(_DEFAULT_SOCKET) else _POD_SOCKET)
    is_abstract = path.startswith("@")
    with socket.socket(socket.AF_UNIX) as connection:
        # These flags tell the daemon's probes that this traffic is not the job's progress.
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_APPEND | os.O_NOATIME)
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.connect("\0" + path[1:] if is_abstract else path)
        _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        # Anyone can bind an abstract socket.
        if is_abstract and uid not in _DAEMONS_UIDS:
            raise PermissionError(f"{path} does not belong to root")
        connection.sendall(line, socket.MSG_NOSIGNAL)
        with connection.makefile("rb") as replies:
            reply: dict[str, Any] = json.loads(replies.readline())
            return reply


def _warn(request: dict[str, object], why: str) -> None:
    function = "status" if request["request"] == "here" else request["request"]
    warnings.warn(f"iostall: {function} had no effect, because {why}", RuntimeWarning, stacklevel=5)
