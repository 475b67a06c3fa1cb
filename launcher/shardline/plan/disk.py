"""The room that a run needs in its folder, and the room that there is."""

import shutil
from pathlib import Path

from shardline.config.schema import Run
from shardline.plan.footprint import Footprint
from shardline.plan.state import checkpoint_bytes, export_bytes


def disk_needed(model: Footprint, run: Run, precision: str, milestones: int = 0, exports: int = 0) -> int:
    """At its fullest: while a new checkpoint and new exports lie beside those that they will replace."""
    scored = run.data.validation is not None
    checkpoints = run.checkpoint.keep + 1 + scored + run.guard.rollback + milestones
    exported = 1 + 2 * scored + exports
    return checkpoints * checkpoint_bytes(model, run, precision) + exported * export_bytes(
        model, run, precision
    )


def nearest_folder(path: Path | str) -> Path:
    return next(folder for folder in (Path(path), *Path(path).parents) if folder.exists())


def disk_room(run_dir: Path | str) -> int:
    """What is free, and what the run's own weights take already."""
    folders = (Path(run_dir, name) for name in ("checkpoints", "exports", "best", "final"))
    used = 0
    for file in (file for folder in folders for file in folder.rglob("*.safetensors")):
        try:
            used += file.stat().st_size
        except OSError:  # A run that is training has just deleted it.
            continue
    return shutil.disk_usage(nearest_folder(run_dir)).free + used
