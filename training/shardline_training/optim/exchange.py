"""One round of an update: gradients go to their owners, who all compute at once, and changes come back."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from shardline_training.optim.ownership import Matrix


@dataclass(frozen=True)
class Work:
    """What a round does with each matrix. All tensors are flat."""

    gradient: Callable[[Matrix], Tensor]
    """This rank's share of the gradient, on any device."""
    change: Callable[[Matrix, Tensor], Tensor]
    """On the owner: from the whole gradient to what is added to the weights."""
    apply: Callable[[Matrix, Tensor], None]
    """Takes this rank's share of that change."""


class ShardedRound:
    """ZeRO-1 to 3: one all-to-all each way, or none where each matrix lies whole on its owner."""

    def __init__(self, matrices: list[Matrix], rank: int, world: int, device: torch.device) -> None:
        self.device = device
        moving = [matrix for matrix in matrices if matrix.holders.keys() - {matrix.owner}]
        self.exchanges = bool(moving)
        self.local = [m for m in matrices if m.owner == rank and not m.holders.keys() - {rank}]
        self.held = sorted((m for m in moving if rank in m.holders), key=lambda matrix: matrix.owner)
        self.held_counts = [matrix.holders[rank] for matrix in self.held]
        self.owned = [matrix for matrix in moving if matrix.owner == rank]
        self.arrivals = sorted(((source, m) for m in self.owned for source in m.holders), key=lambda a: a[0])
        self.to_each, self.from_each = [0] * world, [0] * world
        for matrix in self.held:
            self.to_each[matrix.owner] += matrix.holders[rank]
        for source, matrix in self.arrivals:
            self.from_each[source] += matrix.holders[source]

    def run(self, work: Work) -> None:
        outgoing, incoming = (
            _buffer(sum(self.to_each), self.device),
            _buffer(sum(self.from_each), self.device),
        )
        shares = list(zip(self.held, outgoing.split(self.held_counts), strict=True))
        for matrix, share in shares:
            share.copy_(work.gradient(matrix))
        if self.exchanges:
            dist.all_to_all_single(incoming, outgoing, self.from_each, self.to_each)
        for matrix in self.local:
            work.apply(matrix, work.change(matrix, work.gradient(matrix).to(self.device)))
        counts = [matrix.holders[source] for source, matrix in self.arrivals]
        arrived = dict(zip(self.arrivals, incoming.split(counts), strict=True))
        for matrix in self.owned:
            runs = [arrived[source, matrix] for source in matrix.holders]
            torch._foreach_copy_(runs, work.change(matrix, torch.cat(runs)).split([len(run) for run in runs]))
        if self.exchanges:
            dist.all_to_all_single(outgoing, incoming, self.to_each, self.from_each)
        for matrix, share in shares:
            work.apply(matrix, share)


class ReplicatedRound:
    """ZeRO-0: the owners have their gradients already, and each broadcasts its changes in one buffer."""

    def __init__(self, matrices: list[Matrix], rank: int, world: int, device: torch.device) -> None:
        self.rank, self.device = rank, device
        self.by_owner: dict[int, list[Matrix]] = defaultdict(list)
        for matrix in matrices:
            self.by_owner[matrix.owner].append(matrix)

    def run(self, work: Work) -> None:
        mine = self._allocate(self.by_owner.get(self.rank, []))
        for matrix, slot in mine[1]:
            slot.copy_(work.change(matrix, work.gradient(matrix)))
        for owner, matrices in self.by_owner.items():
            buffer, slots = mine if owner == self.rank else self._allocate(matrices)
            dist.broadcast(buffer, owner)
            for matrix, slot in slots:
                work.apply(matrix, slot)

    def _allocate(self, matrices: list[Matrix]) -> tuple[Tensor, list[tuple[Matrix, Tensor]]]:
        counts = [matrix.count for matrix in matrices]
        buffer = _buffer(sum(counts), self.device)
        return buffer, list(zip(matrices, buffer.split(counts), strict=True))


def _buffer(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device=device)
