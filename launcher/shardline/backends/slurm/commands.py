"""Calls to Slurm's own programs. None of them needs accounting."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

TIMEOUT = 60
# A user's defaults for these programs would filter, reformat or question what we ask.
DEFAULTS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
GPU_MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
NODE_VARIABLES = tuple(
    f"SHARDLINE_{name}" for name in ("JOB", "GENERATION", "NODE", "HOST", "ADDRESS", "ADDRESSES", "REJOIN")
)
ALIASES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}
OVER = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "REVOKED"),
)
FIELDS = (
    *("JobArrayID", "State", "Reason", "RestartCnt", "Requeue", "exit_code"),
    *("SubmitTime", "PreemptTime", "EndTime", "Name", "Comment"),
)


class SlurmError(Exception):
    """Slurm is absent, down, or has said no."""


@dataclass(frozen=True)
class Listed:
    """A job as squeue shows it."""

    id: str
    state: str
    reason: str
    restarts: int
    requeues: bool
    exit_code: int
    submitted: int | None
    preempted: int | None
    ends: int | None
    name: str
    comment: str

    @property
    def active(self) -> bool:
        return self.state not in OVER


def call(*command: str, environment: dict[str, str] | None = None) -> str:
    given = {k: v for k, v in (environment or os.environ).items() if not k.startswith(DEFAULTS)}
    try:
        done = subprocess.run(
            command,
            env=given if environment else given | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
        )
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer within {TIMEOUT} s") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} ended with code {done.returncode}")
    return done.stdout


def queue(user: int) -> dict[str, Listed]:
    """The user's jobs by id, with those that ended in the last few minutes."""
    return _squeue(f"--user={user}")


def look_up(job_id: str) -> Listed | None:
    try:
        return _squeue(f"--jobs={job_id}").get(job_id)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise


def _squeue(choice: str) -> dict[str, Listed]:
    columns = ",".join(f"{field}:\x1f" for field in FIELDS)
    text = call("squeue", "--noheader", "--all", "--array", "--states=all", choice, f"--Format={columns}")
    jobs = {}
    for line in text.split("\n"):
        if len(cells := line.split("\x1f")[:-1]) == len(FIELDS):
            job_id, state, reason, restarts, requeues, status, *times, name, comment = cells
            submitted, preempted, ends = (int(time) if time.isdigit() else None for time in times)
            jobs[job_id] = Listed(
                job_id, state, "" if reason == "None" else reason, int(restarts), requeues == "1",
                _exit_code(status), submitted, preempted, ends, name, comment,
            )  # fmt: skip
    return jobs


def _exit_code(status: str) -> int:
    """Older releases print the status as wait() gives it, and newer ones code:signal."""
    code, colon, _ = status.partition(":")
    return int(code) >> (0 if colon else 8) & 255 if code.isdigit() else 0


def nodes(hosts: str) -> dict[str, tuple[str, bool]]:
    """Each node's address, and whether it is down."""
    text = call("sinfo", "--noheader", "--all", "--Node", f"--nodes={hosts}", "--format=%N %o %t")
    rows = (line.split() for line in text.splitlines())
    return {name: (address, bool(re.match(r"down|fail|.*\*", state))) for name, address, state in rows}


def submitting_environment(options: Iterable[str] = ()) -> dict[str, str]:
    """Without what belongs to this machine or its job, and what sbatch would prefer to our `options`."""
    beaten = {f"SBATCH_{ALIASES.get(name, name).upper().replace('-', '_')}" for name in options}
    dropped = {*beaten, *GPU_MASKS, *NODE_VARIABLES, "SBATCH_WAIT"}
    if "SLURM_JOB_ID" in os.environ:
        dropped |= {name for name in os.environ if name.startswith(OF_A_JOB) and name not in OF_THE_CLUSTER}
    return {name: value for name, value in os.environ.items() if name not in dropped}


def sbatch(*arguments: str, overriding: Iterable[str] = ()) -> str:
    """Returns the new job's id."""
    text = call("sbatch", "--parsable", *arguments, environment=submitting_environment(overriding))
    return text.strip().rpartition("\n")[2].partition(";")[0]


def cancel(*job_ids: str, only_pending: bool = False) -> None:
    if job_ids:
        call("scancel", "--quiet", *["--state=PENDING"] * only_pending, *job_ids)
