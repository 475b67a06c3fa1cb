"""The Slurm back end."""

from shardline.backends.slurm.state import JobState, job_state, withdraw

__all__ = ["JobState", "job_state", "withdraw"]
