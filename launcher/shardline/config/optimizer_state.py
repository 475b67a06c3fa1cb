"""What each optimizer keeps for a parameter of a given shape. The trainer allocates by it; plans read it."""

from collections import Counter
from math import prod

from shardline.config.optimizer import Optimizer

Shape = tuple[int, ...]

FP32 = 4
ROUND = 1 << 25
"""The elements that a rank updates between two exchanges, unless one matrix is larger."""


def state_bytes(settings: Optimizer, shape: Shape, hidden: bool = True) -> int:
    """A parameter's state over all ranks, without its master weight.

    `hidden` is false for embeddings and the head, which Muon leaves to AdamW.
    """
    if not has_owner(settings, shape, hidden):
        return 2 * FP32 * prod(shape)
    alike = Counter(parts(settings, shape))
    return FP32 * sum(count * sum(state_sizes(settings, part).values()) for part, count in alike.items())


def workspace_bytes(settings: Optimizer, shape: Shape, hidden: bool = True) -> int:
    """An upper estimate of the device memory that a rank borrows while this parameter is updated."""
    if not has_owner(settings, shape, hidden) or not prod(shape):
        return 0
    largest = max(parts(settings, shape), key=prod)
    # A round's buffers; one matrix's gradient, change and two temporaries; and its state, if offloaded.
    count = prod(largest)
    return FP32 * (3 * max(count, ROUND) + 4 * count + sum(state_sizes(settings, largest).values()))


def has_owner(settings: Optimizer, shape: Shape, hidden: bool = True) -> bool:
    """Whether the state lives with owners, and so is spread over the ranks even at ZeRO-0."""
    if settings.name == "muon":
        return hidden and len(shape) in (2, 3) and min(shape[-2:]) > 1
    return settings.name != "adamw"


def parts(settings: Optimizer, shape: Shape) -> list[Shape]:
    """The consecutive runs of a parameter that are updated on their own, and so may have different owners."""
    if not prod(shape):
        return []
    if settings.name == "muon":
        return [shape[-2:]] * prod(shape[:-2])
    if settings.name == "shampoo":
        rows, *rest = [side for side in shape if side > 1] or [1]
        return [(band, *rest) for band in _cut(rows, settings.block_size)]
    return [shape]


def state_sizes(settings: Optimizer, part: Shape) -> dict[str, int]:
    """The number of elements in each kind of state of one part."""
    count = prod(part)
    if settings.name == "muon":
        return {"momentum_buffer": count}
    if settings.name == "shampoo":
        cuts = [_cut(side, settings.block_size) for side in part]
        blocks = prod(map(len, cuts))
        squares = sum(blocks // len(cut) * sum(side**2 for side in cut) for cut in cuts)
        # Other blocks can add up to the same size, so the name keeps a resume from mixing them up.
        size = settings.block_size
        return {"exp_avg": count, "exp_avg_sq": count, f"factors_{size}": squares, f"roots_{size}": squares}
    sizes = {"exp_avg": count} if settings.momentum else {}
    if len(part) < 2:
        return sizes | {"exp_avg_sq": count}
    return sizes | {"exp_avg_sq_row": count // part[-1], "exp_avg_sq_col": count // part[-2]}


def _cut(length: int, longest: int) -> list[int]:
    return [min(longest, length - first) for first in range(0, length, longest)]
