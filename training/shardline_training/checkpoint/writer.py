"""A rank's pieces as safetensors files: copied to host memory at once, and written out later."""

import json
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from shardline.run.manifest import BLOCK, check_file
from shardline_training.checkpoint.reader import DTYPES
from shardline_training.pieces import Piece

FILE_BYTES = 1 << 30
"""Files of this size are verified side by side, and waste nothing of pinned memory's powers of two."""
SMALL = 1 << 12
"""A replicated tensor with fewer elements is saved by one rank, and not cut up."""

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def owned(pieces: list[Piece], rank: int, world: int) -> list[Piece]:
    """Shares the replicated pieces out, so that each element is saved once."""
    mine = []
    for index, piece in enumerate(piece for piece in pieces if piece.replicated):
        count = piece.data.numel()
        if count >= SMALL:
            mine.append(_part(piece, count * rank // world, count * (rank + 1) // world))
        elif index % world == rank:
            mine.append(piece)
    return [piece for piece in pieces if not piece.replicated] + mine


def _part(piece: Piece, first: int, end: int) -> Piece:
    return replace(piece, offset=piece.offset + first, data=piece.data[first:end])


def _into_files(pieces: list[Piece]) -> list[list[Piece]]:
    files: list[list[Piece]] = [[]]
    room = FILE_BYTES
    # The widest type first, so that every tensor is aligned.
    for piece in sorted(pieces, key=lambda piece: -piece.data.itemsize):
        while piece.data.numel():
            if room < piece.data.itemsize:
                files.append([])
                room = FILE_BYTES
            count = min(piece.data.numel(), room // piece.data.itemsize)
            files[-1].append(_part(piece, 0, count))
            room -= count * piece.data.itemsize
            piece = _part(piece, count, piece.data.numel())
    return files


@dataclass(frozen=True)
class _File:
    header: bytes
    body: torch.Tensor


class Snapshot:
    """Holds one copy of this rank's share, in buffers that every save uses again."""

    def __init__(self, rank: int, pinned: bool) -> None:
        self.rank, self.pinned = rank, pinned
        self.buffers: list[torch.Tensor] = []
        self.files: list[_File] = []

    def allocate(self, pieces: list[Piece]) -> None:
        sizes = [sum(piece.data.nbytes for piece in file) for file in _into_files(pieces)]
        if sizes != [len(buffer) for buffer in self.buffers]:
            self.buffers = [
                torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=self.pinned) for size in sizes
            ]

    def take(self, pieces: list[Piece]) -> None:
        """The only part of a save that training waits for."""
        self.allocate(pieces)
        self.files = []
        for file, buffer in zip(_into_files(pieces), self.buffers, strict=True):
            entries, first = {}, 0
            for piece in file:
                data, end = piece.data, first + piece.data.nbytes
                buffer[first:end].view(data.dtype).copy_(data, non_blocking=True)
                entry = {"dtype": DTYPE_NAMES[data.dtype], "shape": [len(data)], "data_offsets": [first, end]}
                entries[f"{piece.name}@{piece.offset}"], first = entry, end
            header = json.dumps(entries).encode()
            header += b" " * (-len(header) % 8)
            self.files.append(_File(struct.pack("<Q", len(header)) + header, buffer))
        if self.pinned:
            torch.cuda.synchronize()

    def write(self, folder: Path) -> dict[str, dict[str, Any]]:
        """Writes, syncs and reads back each file, and returns their entries for the manifest."""
        entries = {}
        for index, file in enumerate(self.files):
            path = folder / f"rank-{self.rank:05d}-{index:03d}.safetensors"
            entries[path.name] = _write(path, file)
            check_file(path.name, entries[path.name], path)
        return entries


def _write(path: Path, file: _File) -> dict[str, Any]:
    """By hand, since the library would copy each tensor again and hold the GIL while it writes."""
    digest, body = xxhash.xxh3_128(), file.body.numpy().data
    with path.open("wb") as output:
        blocks = [body[first : first + BLOCK] for first in range(0, len(body), BLOCK)]
        for block in (memoryview(file.header), *blocks):
            digest.update(block)
            output.write(block)
        output.flush()
        os.fsync(output.fileno())
        if hasattr(os, "posix_fadvise"):
            # So that the read-back sees the disk, and not the page cache.
            os.posix_fadvise(output.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {"size": len(file.header) + len(body), "xxh3": digest.hexdigest()}
