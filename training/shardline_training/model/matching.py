"""Pairs stored weights with a model's tensors, and lists by name what does not fit."""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from shardline.errors import UserError
from shardline_training.model.state import all_tensors, first_names
from shardline_training.model.weight_files import Stored

LISTED = 20


class Outline:
    """What a model's weights must look like. It holds none of them."""

    def __init__(self, model: nn.Module) -> None:
        tensors = all_tensors(model)
        self.first = first_names(model)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.floats = {
            name
            for name, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        }
        self.buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}


def unwrapped(stored: dict[str, Stored], names: Collection[str]) -> dict[str, Stored]:
    """Drops what torch.compile, DDP, activation checkpointing and Lightning add to a model's names."""
    inner = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
    stored = {inner.sub("", name): tensor for name, tensor in stored.items()}
    for prefix in ("module.", "model."):
        shorter = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}
        fits_better = sum(name in names for name in shorter) > sum(name in names for name in stored)
        foreign = prefix == "module." and not any(name.startswith(prefix) for name in names)
        if (fits_better or foreign) and all(name.startswith(prefix) for name in stored):
            stored = shorter
    return stored


def matched(
    stored: dict[str, Stored], outline: Outline, path: Path, excused: Callable[[str], bool] | None = None
) -> dict[str, Stored]:
    """Checks all names and shapes. `excused` says which names may be missing or left over."""
    wanted, first = outline.shapes, outline.first
    # Scripts differ in which buffers they save; the ones that the model computes itself are not loaded.
    known = wanted.keys() | outline.buffers
    sources: dict[str, list[str]] = {}
    for name in stored:
        if name in wanted:
            sources.setdefault(first[name], []).append(name)
    missing = [name for name in wanted if first[name] == name and name not in sources]
    problems = {
        "Missing from the file": [name for name in missing if not (excused and excused(name))],
        "Not in the model": [n for n in stored if n not in known and not (excused and excused(n))],
        "Of another shape": [
            f"{name}: {list(tensor.shape)} in the file, {list(wanted[name])} in the model"
            for name, tensor in stored.items()
            if name in wanted and tensor.shape != wanted[name]
        ],
    }
    if any(problems.values()):
        lists = "".join(f"{title}:\n{listing(names)}\n" for title, names in problems.items() if names)
        raise UserError(
            f"The weights in {path} do not fit the model.\n{lists}"
            "Give the model the settings that these weights were saved with."
        )

    def read(name: str) -> Tensor:
        source, *copies = sources[name]
        tensor = stored[source].read()
        if tensor.is_meta or tensor.is_sparse:
            raise UserError(f"{path}: {source} is stored without all its values. Save it as a dense tensor.")
        if name in outline.floats and not (tensor.is_floating_point() and tensor.element_size() > 1):
            raise UserError(f"{path}: {source} is {tensor.dtype}. Training needs unquantized weights.")
        if name in outline.floats and tensor.numel() and tensor.max().isnan():
            raise UserError(f"{path}: {source} holds NaN. Use weights from before their run diverged.")
        for copy in copies:
            if not torch.equal(stored[copy].read().to(tensor.dtype), tensor):
                raise UserError(
                    f"{path}: {source} and {copy} differ, but the model ties them together. "
                    "Untie them (in a transformers config, tie_word_embeddings: false)."
                )
        return tensor

    return {name: Stored(wanted[name], partial(read, name)) for name in sources}


def listing(names: list[str]) -> str:
    more = [f"and {len(names) - LISTED} more"] if len(names) > LISTED else []
    return "\n".join(f"  {name}" for name in names[:LISTED] + more)
