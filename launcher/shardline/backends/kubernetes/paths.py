"""What a run file's paths mean in a pod, where its folder is not."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardline.config.document import read_document
from shardline.config.load import apply_overrides
from shardline.config.paths import anchored, map_paths
from shardline.config.schema import Run
from shardline.config.validation import validate
from shardline.errors import UserError

SENT = ("model.factory", "model.code", "model.config")
WRITTEN = ("run_dir", "data.cache", "checkpoint.mirror", "log.prometheus.textfile")


def load_as_written(path: Path, overrides: Sequence[str], name: str) -> Run:
    """The run with its relative paths still relative. `name` is for a run that has none."""
    document = read_document(path)
    apply_overrides(document, overrides, None)
    document.tree = map_paths(document.tree, _homeless)
    run = validate(Run, document)
    name = run.name or name
    return run.model_copy(update={"name": name, "run_dir": run.run_dir or f"runs/{name}"})


def _homeless(key: str, text: str) -> str:
    if text.startswith("~") and key not in SENT:
        raise UserError(f"{key} is {text}, but a pod has no home folder. Name a path on one of its volumes.")
    return text


@dataclass(frozen=True)
class Places:
    files: Path
    """What was sent with the run file."""
    data: Path
    runs: Path
    lasting: list[Path]
    """The volumes that can be written, and outlast the pod."""

    def settle(self, run: Run) -> Run:
        """Makes paths absolute: what is written goes to `runs`; what is read was sent, or is on `data`."""

        def place(key: str, text: str) -> str:
            if key in WRITTEN:
                return str(self.runs / os.path.normpath(text).removeprefix("runs/"))
            return str(self.files / text) if os.path.exists(self.files / text) else text

        tree = map_paths(run.model_dump(mode="json", exclude_none=True), place)
        run = Run.model_validate(anchored(tree, self.data))
        kept = {
            "run_dir": run.run_dir,
            "data.cache": run.data.cache,
            "checkpoint.mirror": run.checkpoint.mirror,
        }
        for key, path in kept.items():
            if path and "://" not in path and not any(map(Path(path).is_relative_to, self.lasting)):
                volumes = " or ".join(map(str, self.lasting))
                raise UserError(
                    f"{key} is {path}, which is on no lasting volume of the pod. "
                    f"Make it relative, or put it under {volumes}."
                )
        return run
