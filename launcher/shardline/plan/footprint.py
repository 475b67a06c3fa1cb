"""All that the memory and speed models need to know about a network."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self


def item_bytes(precision: str) -> int:
    """Of a working weight or an activation. fp8 is a way to multiply, and stores bf16."""
    return 4 if precision == "fp32" else 2


class Weight(NamedTuple):
    shape: tuple[int, ...]
    copies: int
    trainable: bool
    table: bool = False
    """An embedding or a head, and so not one of a block's matrices."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Activations(NamedTuple):
    """Bytes for each token that the forward pass leaves for the backward pass, over all blocks."""

    eager: float
    compiled: float
    """The compiler keeps what products take and give, and recomputes the rest inside its fused kernels."""
    products: float
    """The results of products, which selective recomputation keeps."""
    inputs: float
    """The blocks' inputs, which any recomputation keeps."""
    outside: float
    """Before the first block and after the last, without the logits."""


@dataclass(frozen=True)
class Footprint:
    """It holds for one precision and one sequence length."""

    weights: list[Weight]
    blocks: int
    vocab: int
    width: int
    """Of the head's input."""
    tied: bool
    head_trained: bool
    fused_loss: bool
    flops_per_token: float
    activations: Activations
    source: Literal["config", "trace", "shapes"]
    """With `shapes` the forward pass could not be traced, so the activations are a rule of thumb."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        weights = [Weight(tuple(shape), *rest) for shape, *rest in stored["weights"]]
        return replace(cls(**stored), weights=weights, activations=Activations(*stored["activations"]))

    @property
    def parameters(self) -> int:
        return sum(weight.size * weight.copies for weight in self.weights)

    @property
    def trainable(self) -> int:
        return sum(weight.size * weight.copies for weight in self.weights if weight.trainable)

    def largest(self, trainable: bool) -> int:
        """The elements of the largest parameter; with `trainable`, of those that are trained."""
        return max((w.size for w in self.weights if w.trainable or not trainable), default=0)
