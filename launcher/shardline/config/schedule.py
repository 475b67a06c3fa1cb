"""The `schedule` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from shardline.config.values import TEXT, Section, schema, whole_number


def _span(value: Any) -> int | str:
    share = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", str(value))
    if share and float(share[1]) <= 100:
        return f"{share[1]}%"
    try:
        if (steps := whole_number(value)) >= 0:
            return steps
    except ValueError:
        pass
    raise ValueError("expected a number of steps, or a share of the run such as 5%")


Span = Annotated[int | str, PlainValidator(_span), schema({"type": "integer", "minimum": 0}, TEXT)]


def span_steps(span: int | str, total_steps: int) -> int:
    return span if isinstance(span, int) else round(float(span[:-1]) * total_steps / 100)


class Schedule(Section):
    name: Literal["cosine", "constant", "linear", "wsd"] = "cosine"
    """The rate's shape after warmup. `wsd` holds the peak, then falls linearly over `decay`."""
    warmup: Span = 0
    """Steps of linear warmup, or a share such as `5%`. A share is fixed in steps at the first start."""
    decay: Span = "10%"
    """The length of `wsd`'s final decay."""
    min_lr: float = Field(0, ge=0)
    """The rate at the last step."""
