"""Messages between processes: a length, then JSON. Never pickle."""

import json
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

HEADER = struct.Struct("<I")
LARGEST_MESSAGE = 32 << 20
SLOW_IMPORTS = ("ml_dtypes", "torch.fx.experimental.symbolic_shapes", "torch.distributed.tensor", "pytest")
"""A reply names those that its worker has loaded. None imports Triton, or changes what torch does."""

# Bound now, so that a candidate that patches `json` does not break its own worker.
_dumps, _loads = json.dumps, json.loads


def send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    body = _dumps(message, separators=(",", ":")).encode()
    frame = HEADER.pack(len(body)) + body
    sent = socket.send_fds(channel, [frame], descriptors) if descriptors else 0
    if sent < len(frame):
        channel.sendall(frame[sent:])


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Block for one message from a trusted sender. Raises EOFError once it has gone."""
    header, descriptors, _, _ = socket.recv_fds(channel, HEADER.size, 4)
    if not header:
        raise EOFError
    (size,) = HEADER.unpack(header + _exactly(channel, HEADER.size - len(header)))
    return _loads(_exactly(channel, size)), descriptors


def has_message(channel: socket.socket) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(0))


def _exactly(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := channel.recv(size - len(data))):
            raise EOFError
        data += part
    return data
