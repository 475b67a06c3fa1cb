"""A tokenized file in the cache: its tokens, then where each document begins, then a JSON footer."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from shardline.data.arrays import Array
from shardline.data.cache import VERSION, parse_entry, publish
from shardline.data.records import Reader

BATCH_CHARS = 1 << 18
TARGET = 1 << 31  # in an example's tokens, this bit marks the ones that are trained on
MAX_FOOTER = 1 << 16
STEP = 1 << 20


class Encoded(NamedTuple):
    tokens: np.ndarray
    ends: list[int]
    """Where in `tokens` a document ends."""
    counts: dict[str, int]


class Entry(NamedTuple):
    tokens: Array
    borders: Array
    """The offset of each document, and of the end."""
    fingerprint: str
    """Of the tokens, so that compressing a file or changing its line ends does not stop a resume."""
    counts: dict[str, int]
    first_skipped: str


def write_encoded(path: Path, dtype: str, batches: Iterable[Encoded], reader: Reader) -> None:
    """`reader` has counted what it left out by the time that the batches end."""
    hashes = xxhash.xxh3_64(), xxhash.xxh3_64()
    counts: Counter[str] = Counter()
    tokens = documents = 0
    with publish(path) as file, tempfile.SpooledTemporaryFile(1 << 20, dir=path.parent) as borders:
        borders.write(bytes(8))
        for batch in batches:
            blocks = batch.tokens.astype(dtype, copy=False), np.array(batch.ends, "<i8") + tokens
            for block, out, state in zip(blocks, (file, borders), hashes, strict=True):
                out.write(block.data)
                state.update(block.data)
            tokens += len(batch.tokens)
            documents += len(batch.ends)
            counts.update(batch.counts)
        file.write(bytes(-file.tell() % 8))
        borders.seek(0)
        while spooled := borders.read(1 << 20):
            file.write(spooled)
        footer = {
            "version": VERSION,
            "dtype": dtype,
            "tokens": tokens,
            "documents": documents,
            "fingerprint": "".join(state.hexdigest() for state in hashes),
            "counts": counts + reader.counts,
            "first_skipped": reader.first_skipped[:1000],
        }
        file.write(b"\n" + json.dumps(footer).encode())


def read_encoded(path: Path) -> Entry | None:
    """None if it is missing or not whole."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - MAX_FOOTER))
            line = file.read().rpartition(b"\n")[2]
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not (footer := parse_entry(path, line)):
        return None
    tokens = Array.dense(str(path), size, 0, footer["dtype"], (footer["tokens"],))
    borders = Array.dense(str(path), size, tokens.end + -tokens.end % 8, "<i8", (footer["documents"] + 1,))
    if borders.end + 1 + len(line) != size:
        return None
    return Entry(tokens, borders, footer["fingerprint"], footer["counts"], footer["first_skipped"])


def piece_borders(borders: Array, seq_len: int) -> Array:
    """How many pieces lie before each document. It is a file of its own, so seq_len needs no new tokens."""
    path = Path(borders.path).with_suffix(f".pieces-{seq_len}")
    if not path.exists() or path.stat().st_size != borders.nbytes:
        with publish(path) as file:
            file.write(bytes(8))
            total = 0
            for start in range(0, borders.shape[0] - 1, STEP):
                targets = np.maximum(np.diff(borders.open()[start : start + STEP + 1]) - 1, 0)
                before = np.cumsum(-(-targets // seq_len), dtype="<i8") + total
                file.write(before.data)
                total = int(before[-1])
    return Array.dense(str(path), borders.nbytes, 0, "<i8", borders.shape)
