"""Checks the run folder's disk: its room, its speed, and the renames that checkpoints rely on."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from shardline.doctor.findings import Finding
from shardline.plan.disk import disk_room, nearest_folder
from shardline.plan.units import in_bytes

BLOCK, MOST, SECONDS = 8 << 20, 256 << 20, 3.0
LITTLE_ROOM = 1 << 30
SLOW = 50e6
CHECK = "run folder"


def check_folder(run_dir: Path, needed: int | None, saved: int | None, grace: float) -> Iterator[Finding]:
    """`needed` is for the whole run, and `saved` is what this node writes of one checkpoint."""
    try:
        room, speed = disk_room(run_dir), write_speed(nearest_folder(run_dir))
    except OSError as error:
        text = f"Cannot write, sync and rename in {run_dir}: {error.strerror}."
        fix = (
            "Choose a run_dir on a writable file system with room. An object store goes in checkpoint.mirror."
        )
        yield Finding("problem", CHECK, text, fix)
        return
    yield Finding("ok", CHECK, f"{run_dir} has room for {in_bytes(room)}, and takes {speed / 1e6:,.0f} MB/s")
    if needed and room < needed:
        text = f"The run needs up to {in_bytes(needed)}, and there is room for {in_bytes(room)}."
        yield Finding("problem", CHECK, text, "Free some, choose another run_dir, or lower checkpoint.keep.")
    elif not needed and room < LITTLE_ROOM:
        yield Finding("warning", CHECK, "There is little room for checkpoints.", "Choose another run_dir.")
    # A checkpoint is written, and then read back.
    if saved and (seconds := 2 * saved / speed) > grace:
        text = f"A checkpoint would take about {seconds:,.0f} s, and checkpoint.grace allows {grace:g} s."
        yield Finding("warning", CHECK, text, "Raise checkpoint.grace, or put run_dir on a faster disk.")
    elif not saved and speed < SLOW:
        yield Finding("warning", CHECK, "Checkpoints will be slow to write.", "Put run_dir on a faster disk.")


def write_speed(folder: Path) -> float:
    """Bytes a second, to the disk itself. It leaves nothing behind."""
    block = os.urandom(BLOCK)
    with tempfile.TemporaryDirectory(prefix=".shardline-doctor-", dir=folder) as name:
        draft = Path(name, "draft")
        draft.mkdir()
        began = time.monotonic()
        with (draft / "file").open("wb") as file:
            while file.tell() < MOST and time.monotonic() - began < SECONDS:
                file.writelines([block] * 4)
                file.flush()
                os.fsync(file.fileno())
            speed = file.tell() / (time.monotonic() - began)
        draft.rename(draft.with_name("whole"))
    return speed
