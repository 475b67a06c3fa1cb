"""What Slurm says of a run's job."""

from dataclasses import dataclass

from shardline.run.folder import RunFolder


@dataclass(frozen=True)
class JobState:
    id: str
    job: str
    state: str
    reason: str
    active: bool
    submitted: float


def job_state(folder: RunFolder) -> JobState | None:
    return None


def withdraw(folder: RunFolder, state: JobState, holds_folder: bool) -> None:
    raise NotImplementedError
