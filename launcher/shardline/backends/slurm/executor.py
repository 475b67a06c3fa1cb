"""Queueing functions through submitit. They run in the batch step, and start srun themselves."""

import io
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import submitit

from shardline.backends.slurm.commands import SlurmError, submitting_environment
from shardline.backends.slurm.options import Options


def enqueue(
    functions: list[Callable[[], object]], options: Options, setup: list[str], python: str, folder: Path
) -> list[str]:
    """Returns the ids. Several functions make a job array. `folder` holds submitit's files."""
    # With exec, Slurm's TERM meets our handler and not a shell, whose death would end every node's save.
    executor = submitit.SlurmExecutor(folder, python=f"exec {shlex.quote(python)} -P")
    executor.update_parameters(
        additional_parameters=options,
        setup=setup,
        use_srun=False,
        stderr_to_stdout=True,
        # None takes out submitit's own default.
        job_name=None,
        time=None,
        wckey=None,
    )
    try:
        with _environment(submitting_environment(options)), redirect_stderr(io.StringIO()):
            return [job.job_id for job in executor.submit_array(functions)]
    except submitit.core.utils.FailedJobError as error:
        raise SlurmError(str(error)) from None


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """submitit starts sbatch in this process's environment."""
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - variables.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)
