"""This node's metrics, for Prometheus."""

from collections.abc import Callable
from typing import Any

from shardline.config.schema import Run
from shardline.run.attempts import Attempt


class Exporter:
    def __init__(self, run: Run, node: int, warn: Callable[[str], None]) -> None:
        self.run, self.node, self.warn = run, node, warn

    def update(self, attempt: Attempt, ranks: dict[int, dict[str, Any]]) -> None:
        """Called twice a second with the latest facts of each of this node's ranks."""

    def close(self) -> None:
        """Called once, as the agent ends."""
