"""TensorBoard and the other views of a run. None of them may ever stop it."""

from typing import TYPE_CHECKING, Any

from shardline.config.schema import Run
from shardline.run.attempts import Attempt
from shardline_training.team import Team

if TYPE_CHECKING:
    from shardline_training.engine.engine import Observer


class Dashboards:
    def __init__(self, attempt: Attempt, run: Run, last_logged: int, team: Team) -> None:
        """Built on every rank. Steps after `last_logged` are about to be made again."""

    def before_step(self, step: int, logged: bool) -> "Observer | None":
        """Called on every rank. The observer, if any, sees the step's gradients."""
        return None

    def log(self, line: dict[str, Any]) -> None:
        """Called on rank 0 with each line of metrics.jsonl."""

    def close(self) -> None:
        """Called on every rank, just before its process ends without any clean-up."""
