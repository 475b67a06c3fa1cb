"""The `data` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from shardline.config.values import NUMBER, TEXT, Count, Section, Whole, listed, schema


class Source(Section):
    path: str
    """A file, folder or glob."""
    weight: float | None = Field(None, gt=0)
    """This source's share of the samples, relative to the others' weights."""


def _sources(value: Any) -> list[Any]:
    return [{"path": item} if isinstance(item, str) else item for item in listed(value)]


def is_fraction(value: Any) -> bool:
    return isinstance(value, int | float | str) and bool(re.fullmatch(rf"-?{NUMBER}%?", str(value)))


def _validation(value: Any) -> float | list[str]:
    if is_fraction(value):
        text = str(value)
        fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < fraction < 1:
            return fraction
    elif value and all(isinstance(item, str) for item in listed(value)):
        return [str(item) for item in listed(value)]
    raise ValueError("expected files, or a fraction of the training data between 0 and 1")


class Data(Section):
    train: Annotated[
        list[Source], Field(min_length=1), BeforeValidator(_sources), schema(TEXT, {"type": "array"})
    ]
    """A file, folder or glob, or a list of them or of `{path, weight}`."""
    validation: (
        Annotated[float | list[str], PlainValidator(_validation), schema(TEXT, {"type": ["number", "array"]})]
        | None
    ) = None
    """Held-out files, or a fraction of `train` to hold out, such as 0.01."""
    seq_len: Count
    """Tokens that the model sees per sample."""
    shuffle: Literal["global", "shard", "none"] = "global"
    """`shard` takes the files in natural order and shuffles inside each."""
    dtype: Literal["uint16", "uint32"] | None = None
    """The type of the tokens in raw .bin files."""
    pad_id: Whole | None = None
    """A token id in ready-made tokens that is never a target."""
    start_shard: Count = 1
    """Begin at this shard (from 1), and at that point of the schedule."""
    cache: str | None = None
    """The folder for tokenized text."""
