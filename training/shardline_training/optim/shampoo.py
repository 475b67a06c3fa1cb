"""Blocked Shampoo with Adam grafting (Gupta et al. 2018; Shi et al. 2023, arXiv 2309.06497)."""

import logging
from collections.abc import Iterator
from itertools import product
from math import prod

import torch
from torch import Tensor

from shardline.config.optimizer import Optimizer
from shardline.config.optimizer_state import Shape

log = logging.getLogger(__name__)

NOISE = 1e-6
"""In an fp32 factor, eigenvalues below this share of the largest are rounding, which a root would blow up."""


class Shampoo:
    def __init__(self, settings: Optimizer) -> None:
        self.settings = settings

    def cost(self, shape: Shape) -> int:
        return prod(shape) * sum(min(side, self.settings.block_size) for side in shape)

    def change(self, gradient: Tensor, state: dict[str, Tensor], lr: float, count: int) -> Tensor:
        settings, (beta1, beta2) = self.settings, self.settings.betas
        first = state["exp_avg"].view_as(gradient).lerp_(gradient, 1 - beta1)
        second = (
            state["exp_avg_sq"].view_as(gradient).mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        )
        filled = 1 - beta2**count
        # The first moment's bias correction is a plain factor, so it waits until the end.
        direction = first / (second / filled).sqrt_().add_(settings.graft_eps)

        started = count >= settings.roots_from
        renew = started and (count == settings.roots_from or count % settings.roots_every == 0)
        for block, factors, roots in self._blocks(gradient.shape, state):
            for side, (factor, root) in enumerate(zip(factors, roots, strict=True)):
                rows = gradient[block].movedim(side, 0).reshape(len(factor), -1)
                factor.addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)
                if renew:
                    _renew(root, factor.double() / filled, 2 * gradient.ndim, settings.eps)
            if started:
                direction[block] = _grafted(first[block], roots, direction[block])
        return direction.mul_(-lr / (1 - beta1**count))

    def _blocks(
        self, shape: Shape, state: dict[str, Tensor]
    ) -> Iterator[tuple[tuple[slice, ...], list[Tensor], list[Tensor]]]:
        """Each block, with a factor and an inverse root for each of its sides."""
        size, used = self.settings.block_size, 0
        cuts = [[slice(low, min(low + size, side)) for low in range(0, side, size)] for side in shape]
        for block in product(*cuts):
            factors, roots = [], []
            for side in (cut.stop - cut.start for cut in block):
                factors.append(state[f"factors_{size}"][used : used + side**2].view(side, side))
                roots.append(state[f"roots_{size}"][used : used + side**2].view(side, side))
                used += side**2
            yield block, factors, roots


def _renew(root: Tensor, factor: Tensor, degree: int, eps: float) -> None:
    try:
        values, vectors = torch.linalg.eigh(factor)
    except torch.linalg.LinAlgError:
        pass
    else:
        powers = (values.clamp(min=NOISE * values[-1].abs()) + eps).pow(-1 / degree)
        renewed = ((vectors * powers) @ vectors.T).float()
        if renewed.isfinite().all():
            root.copy_(renewed)
            return
    log.warning("Shampoo could not take the root of a factor of side %d, and keeps the last one.", len(root))


def _grafted(momentum: Tensor, roots: list[Tensor], adam: Tensor) -> Tensor:
    """Shampoo's direction at the length of Adam's, or Adam's own for a block that has no roots yet."""
    for root in roots:
        # Each product uses up the first side and adds it at the end, so the order comes round again.
        momentum = torch.tensordot(momentum, root, dims=([0], [0]))
    length = momentum.norm()
    return torch.where(length > 0, momentum * (adam.norm() / length), adam)
