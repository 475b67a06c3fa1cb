"""TensorBoard's file format: protocol buffers, each framed by its length and two checksums."""

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event

HEAD, TAIL = 12, 4


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(event: Event) -> bytes:
    body = event.SerializeToString()
    length = struct.pack("<Q", len(body))
    return length + _checksum(length) + body + _checksum(body)


def read_events(path: Path) -> Iterator[tuple[Event, int]]:
    """Each event with the offset at which it ends, up to the first that is cut off or damaged."""
    with path.open("rb") as file:
        end = 0
        while (head := file.read(HEAD))[8:] == _checksum(head[:8]):
            body = file.read(int.from_bytes(head[:8], "little"))
            if file.read(TAIL) != _checksum(body):
                return
            end += HEAD + len(body) + TAIL
            yield Event.FromString(body), end
