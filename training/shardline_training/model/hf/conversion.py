"""Stored weights under the names and layouts that the model uses, by transformers' own rules.

Published files differ from the modules in memory: GPT-2's keys lack a prefix, and experts are stored one
by one but held in a single tensor. `from_pretrained` converts a whole model at once; this does it lazily.
"""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from shardline.errors import UserError
from shardline_training.model.weight_files import Stored

Parts = list[tuple[str, str, Stored]]
"""The stored tensors that go into one conversion, each with its key and the pattern that it matched."""


def converted(stored: dict[str, Stored], model: Any, path: Path) -> dict[str, Stored]:
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    result: dict[str, Stored] = {}
    groups: dict[str, Parts] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state:
            result[key] = stored[key]
        elif pattern is None:
            result[name] = stored[key]
        else:
            groups.setdefault(name, []).append((key, pattern, stored[key]))
    for first, parts in groups.items():
        convert = partial(_convert, by_pattern[parts[0][1]], first, parts, model)
        try:
            shapes = {name: tuple(tensor.shape) for name, tensor in convert(meta=True).items()}
        except Exception as error:  # Each operation has its own way to refuse a shape.
            raise UserError(
                f"The weights in {path} do not fit the model: {parts[0][0]} and its like do not combine "
                f"into {first} ({error})."
            ) from error
        for name, shape in shapes.items():
            result[name] = Stored(shape, partial(_pick, convert, name))
    return result


def _convert(rule: Any, first: str, parts: Parts, model: Any, meta: bool) -> dict[str, torch.Tensor]:
    rule = deepcopy(rule)
    for key, pattern, part in parts:
        rule.add_tensor(first, key, pattern, torch.empty(part.shape, device="meta") if meta else part.read())
    made = rule.convert(first, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _pick(convert: Any, name: str) -> torch.Tensor:
    return convert(meta=False)[name]
