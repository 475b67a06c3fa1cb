"""A line of metrics.jsonl under the names that dashboards show."""

import math
import time
from dataclasses import dataclass
from typing import Any

TAGS = {
    "loss": "train/loss",
    "lr": "train/lr",
    "grad_norm": "train/grad_norm",
    "loss_scale": "train/loss_scale",
    "val_loss": "validation/loss",
    "val_perplexity": "validation/perplexity",
    "val_accuracy": "validation/accuracy",
    "tokens_per_second": "speed/tokens_per_second",
    "step_seconds": "speed/step_seconds",
    "tokens": "progress/tokens",
    "epoch": "progress/epoch",
    "shard": "progress/shard",
}


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    scalars: dict[str, float]
    generations: list[dict[str, str]]


def entry_of(line: dict[str, Any]) -> Entry:
    """What is not finite becomes NaN, whether it comes from the step or, as null, from the file."""
    scalars = {
        tag: line[key] if line[key] is not None and math.isfinite(line[key]) else math.nan
        for key, tag in TAGS.items()
        if key in line
    }
    return Entry(line["step"], line.get("time") or time.time(), scalars, line.get("generations", []))
