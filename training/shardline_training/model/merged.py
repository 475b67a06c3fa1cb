"""A LoRA run's base with its adapters folded in, computed a tensor at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardline.config.schema import Run
from shardline.errors import UserError
from shardline_training.model import lora
from shardline_training.model.blocks import find_blocks
from shardline_training.model.build import origin_of
from shardline_training.model.state import all_tensors, first_names


class Merged:
    def __init__(self, run: Run, trained: dict[str, Tensor]) -> None:
        """`trained` is what the checkpoint holds: the adapters, and any persistent buffers."""
        assert run.model.lora
        origin = origin_of(run, torch.float32)
        model = origin.construct()
        self.trained, self.base = trained, origin.initial()
        self.outline, self.first = all_tensors(model), first_names(model)
        lora.add_adapters(model, run.model.lora, find_blocks(model, run.model.blocks))
        for name, parameter in model.named_parameters():
            if lora.is_adapter(name):
                torch.utils.swap_tensors(parameter, nn.Parameter(trained[lora.stored_name(name)].float()))
        self.adapters: dict[str, Any] = {}
        for path, layer in lora.adapted_layers(model).items():
            _refuse_custom(path, layer.get_base_layer())
            self.adapters[lora.stored_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}")] = layer
        # Tied weights part when an adapter changes one of them.
        parted = {self.first[name] for name in self.adapters}
        self.names = [name for name, first in self.first.items() if name == first or first in parted]
        if run.model.factory and (tied := [name for name in self.names if self.first[name] != name]):
            raise UserError(
                f"{tied[0]} is tied to {self.first[tied[0]]}, so merging an adapter into one would change "
                "both. Export without --merge, and load the adapter with peft."
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        if name in self.trained:
            return self.trained[name]
        tensor = self.base[self.first[name]].read()
        if layer := self.adapters.get(name):
            return tensor.float() + lora.weight_change(layer)
        return tensor

    def shape(self, name: str) -> torch.Size:
        return self.outline[name].shape

    def dtype(self, name: str) -> torch.dtype:
        kind = self.outline[name].dtype
        return torch.float32 if kind.is_floating_point else kind


def _refuse_custom(path: str, layer: nn.Module) -> None:
    """A layer that quantizes or scales its weight would do the same to the adapter's part."""
    if type(layer).forward.__module__.partition(".")[0] not in ("torch", "transformers"):
        raise UserError(
            f"{path} is a {type(layer).__name__} with a forward pass of its own, so merging could change "
            "what it computes. Export without --merge, and load the adapter with peft."
        )
