"""Writes reference.md from the run file's schema."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from shardline.config.schema import Run
from shardline.config.validation import section_in

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# Run-file reference

`docs/make_reference.py` writes this page from the schema.
[Run files and training](training.md) has the syntax.
"""


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [
        choice for inner in get_args(annotation) if get_origin(inner) is Literal for choice in choices(inner)
    ]


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    if field.default_factory or isinstance(value, BaseModel) or value in (None, "", [], {}):
        return ""
    plain = TypeAdapter(Any).dump_python(value, mode="json")
    return f"`{plain if isinstance(plain, str) else json.dumps(plain)}`"


def section(kind: type[BaseModel], prefix: str) -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, field in kind.model_fields.items():
        meaning = " ".join(inspect.cleandoc(field.description or "").split()).replace("|", r"\|")
        if len(options := choices(field.annotation)) > 1:
            meaning += f" One of {', '.join(options)}."
        yield f"| `{prefix}{name}` | {default(field)} | {meaning} |"
    for name, field in kind.model_fields.items():
        if inner := section_in(field.annotation):
            yield f"\n{'###' if prefix else '##'} {prefix}{name}\n"
            yield from section(inner, f"{prefix}{name}.")


def page() -> str:
    return "\n".join([HEAD, *section(Run, "")]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
