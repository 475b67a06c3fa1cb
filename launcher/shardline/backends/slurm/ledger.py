"""What a job's allocations leave in the run folder, for each other and for `status`."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shardline.run.attempts import from_record
from shardline.run.files import read_json, write_json
from shardline.run.folder import RunFolder

STRIKES = 2
"""A node that has failed this many of a job's allocations is excluded."""


def slurm_folder(folder: RunFolder) -> Path:
    return folder.path / "slurm"


@dataclass(frozen=True)
class Stay:
    """One allocation."""

    id: str
    host: str
    """The node that ran the batch script."""
    step: int | None
    """The newest checkpoint at its start."""
    heard: bool = False
    """Whether it lived to see its own end."""
    preempted: bool = False
    blamed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    """Why the job is not coming back. It outlasts Slurm's own memory of the job."""

    state: str
    reason: str


@dataclass(frozen=True)
class Ledger:
    folder: RunFolder
    job: str
    """As in SHARDLINE_JOB: slurm: and the first id. Successors keep it."""

    @property
    def path(self) -> Path:
        return slurm_folder(self.folder) / self.job.replace("slurm:", "job-")

    def stays(self) -> list[Stay]:
        """By generation. Each has a file of its own, so one that was given up for dead overwrites nothing."""
        stays: list[Stay] = []
        while record := read_json(self.path / f"{len(stays)}.json"):
            stays.append(from_record(Stay, record))
        return stays

    def note(self, generation: int, stay: Stay) -> None:
        self._write(f"{generation}.json", stay)

    def outcome(self) -> Outcome | None:
        record = read_json(self.path / "outcome.json")
        return record and from_record(Outcome, record)

    def close(self, outcome: Outcome) -> None:
        self._write("outcome.json", outcome)

    def reopen(self) -> None:
        (self.path / "outcome.json").unlink(missing_ok=True)

    def _write(self, name: str, record: Stay | Outcome) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / name, asdict(record))


def stalls(stays: list[Stay], newest_step: int | None) -> int:
    """The allocations in a row that left the newest checkpoint as it was. A preempted one had no chance."""
    count = 0
    for stay in reversed(stays):
        if stay.step != newest_step:
            break
        count += not stay.preempted
    return count


def bad_nodes(stays: list[Stay]) -> list[str]:
    strikes = Counter(node for stay in stays for node in (stay.blamed if stay.heard else [stay.host]))
    return sorted(node for node, count in strikes.items() if count >= STRIKES)
