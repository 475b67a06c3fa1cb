"""The `checkpoint` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from shardline.config.values import (
    INTEGER,
    TEXT,
    Count,
    Duration,
    Section,
    duration_text,
    listed,
    positive,
    schema,
    seconds,
)


def _mark(value: Any) -> int | str:
    word = str(value).lower()
    if word in ("shard", "epoch"):
        return word
    try:
        return positive(value)
    except ValueError:
        raise ValueError("expected a number of steps, shard or epoch") from None


def _trigger(value: Any) -> int | str:
    try:
        return _mark(value)
    except ValueError:
        pass
    try:
        return duration_text(seconds(value))
    except ValueError:
        raise ValueError("expected a number of steps, a time such as 20m, shard or epoch") from None


Mark = Annotated[int | Literal["shard", "epoch"], PlainValidator(_mark), schema(INTEGER, TEXT)]
Triggers = Annotated[
    list[int | str],
    PlainValidator(lambda value: [_trigger(item) for item in listed(value)]),
    schema(INTEGER, TEXT, {"type": "array"}),
]


class Checkpoint(Section):
    every: Triggers = ["20m"]
    """A number of steps, a time such as `20m`, `shard` or `epoch`, or a list of these."""
    keep: Count = 3
    """How many of the newest checkpoints to keep, beside the best, the rollback target and milestones."""
    milestones: Mark | None = None
    """Keep a checkpoint for good every so many steps, or each `shard` or `epoch`."""
    export: Mark | None = None
    """Keep the weights alone, in `exports/`, every so many steps, or each `shard` or `epoch`."""
    mirror: str | None = None
    """A second folder, or an fsspec URL, for a verified copy of each checkpoint and of the results."""
    grace: Duration = Field("2m", validate_default=True)
    """The time that a stop may take, from the signal to the saved checkpoint."""

    @property
    def interval(self) -> float | None:
        """The shortest of the triggers that are times, in seconds."""
        times = [seconds(item) for item in self.every if isinstance(item, str) and item[0].isdigit()]
        return min(times, default=None)
