"""The container's view of the host: what is mounted for a run, and the run's paths in there."""

import glob
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path

from shardline.config.paths import DATA, HUB_OR_PATH, PLAIN, map_paths
from shardline.config.schema import Run
from shardline.data.cache import cache_folder
from shardline.errors import UserError

IMAGE_OWN = (
    "/bin",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
    "/opt/shardline",
    "/opt/venv",
)
WRITTEN = ("run_dir", "data.cache", "checkpoint.mirror")
MAX_MOUNTS = 200


def _hides_image(folder: Path) -> bool:
    return str(folder) in ("/", "/dev", "/dev/shm", "/opt", "/tmp") or any(
        map(folder.is_relative_to, IMAGE_OWN)
    )


class View:
    """A folder is where it is on the host, so that messages name real paths, or else under /host."""

    def __init__(self) -> None:
        self.sources: dict[Path, Path] = {}
        """By where they are mounted."""
        self.writable: set[Path] = set()
        self._followed: set[Path] = set()

    def folder(self, path: Path | str, writable: bool = False) -> Path:
        """Mounts it, and returns its path inside."""
        return self._mount(Path(path).resolve(), writable)

    def entry(self, path: Path | str) -> Path:
        """The same for a file or folder to read. A file comes with its folder, so that later edits show."""
        path = Path(path)
        if path.is_dir():
            self._follow_all(path, "*")
            return self.folder(path)
        self._follow([path.parent.resolve() / path.name])
        return self.folder(path.parent) / path.name

    def overrides(self, run: Run) -> list[str]:
        """Mounts all that the run names. The overrides replace its paths with those inside."""
        tree = run.model_dump(mode="json", exclude_none=True)
        tree["data"]["cache"] = str(cache_folder(run))
        if run.checkpoint.mirror:
            tree["checkpoint"]["mirror"] = run.checkpoint.mirror.removeprefix("file://")
        tree = map_paths(tree, self._inside)
        overrides = []
        for key in ("model.factory", *HUB_OR_PATH, *PLAIN, "data.train", "data.validation"):
            value = tree
            for part in key.split("."):
                value = value.get(part) or {}
            if isinstance(value, str) and value.startswith("/"):
                overrides.append(f"{key}={value}")
            elif isinstance(value, list):
                overrides.append(f"{key}={json.dumps(value, ensure_ascii=False)}")
        return overrides

    def mounts(self) -> list[tuple[Path, Path, bool]]:
        """Source, target and whether it is writable, without those that another one covers."""
        needed = [
            (source, target, target in self.writable)
            for target, source in sorted(self.sources.items())
            if not any(
                up in (self.writable if target in self.writable else self.sources) for up in target.parents
            )
        ]
        if len(needed) > MAX_MOUNTS:
            raise UserError(
                f"The run's files lie in {len(needed):,} folders, over the limit of {MAX_MOUNTS} mounts. "
                "Name them with a glob, or by a folder above them."
            )
        return needed

    def _mount(self, source: Path, writable: bool = False) -> Path:
        target = Path(f"/host{source}") if _hides_image(source) else source
        self.sources[target] = source
        if writable:
            self.writable.add(target)
        return target

    def _inside(self, key: str, text: str) -> str:
        path = Path(text)
        if not path.is_absolute() or (key == "model.weights" and not path.exists()):
            return text
        if key in WRITTEN or (key == "log.prometheus.textfile" and path.suffix != ".prom"):
            return str(self.folder(path, writable=True))
        if key == "log.prometheus.textfile":
            return str(self.folder(path.parent, writable=True) / path.name)
        if key in DATA and not os.path.lexists(path):
            fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
            pattern = path.relative_to(fixed)
            self._follow_all(fixed, str(pattern))
            return os.path.join(glob.escape(str(self.folder(fixed))), pattern)
        if key in (*DATA, "model.code") and path.is_dir():
            self._follow_all(path, "**")
        if key == "model.factory":
            packages = itertools.takewhile(lambda up: (up / "__init__.py").exists(), path.parents)
            for package in packages:
                self.folder(package)
        return str(self.entry(path))

    def _follow_all(self, folder: Path, pattern: str) -> None:
        real = folder.resolve()
        self._follow(real / name for name in glob.iglob(pattern, root_dir=real, recursive=True))

    def _follow(self, paths: Iterable[Path]) -> None:
        """Mounts what the links among `paths` and their folders lead to, as in the hub cache."""
        for path in paths:
            for link in itertools.takewhile(lambda up: up not in self._followed, (path, *path.parents)):
                self._followed.add(link)
                if not (link.is_symlink() and link.exists()):
                    continue
                target = Path(os.path.normpath(link.parent.resolve() / link.readlink()))
                folder = target if target.is_dir() else target.parent
                if self._mount(folder) != folder and target != folder:
                    self.sources[target] = target
                self._follow([target])
