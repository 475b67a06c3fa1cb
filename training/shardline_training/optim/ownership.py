"""Which rank updates which matrix, and in which round. All of it is pure, so every rank gets one answer."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from math import prod


@dataclass(eq=False)
class Matrix:
    """A run of a parameter that must be whole to be updated. It may have any number of dimensions."""

    name: str
    offset: int
    """Where it starts in the flattened parameter."""
    shape: tuple[int, ...]
    cost: int
    holders: dict[int, int]
    """How many of its elements each rank holds, in their order. Empty where every rank holds them all."""
    owner: int = 0

    @property
    def count(self) -> int:
        return prod(self.shape)


def assign_owners(matrices: list[Matrix], earlier: list[int]) -> None:
    """Evens out the cost of matrices that are updated at the same time.

    `earlier` is each rank's cost in other such groups. It breaks ties, and grows by this group's.
    """
    loads = sorted((0, cost, rank) for rank, cost in enumerate(earlier))
    for cost, group in groupby(_dearest_first(matrices), lambda matrix: matrix.cost):
        alike = list(group)
        quota: Counter[int] = Counter()
        for _ in alike:
            load, before, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, before, rank))
            quota[rank] += 1
            earlier[rank] += cost
        # Matrices of one cost can trade places, so each stays where it lies if that rank is due one.
        moving = []
        for matrix in alike:
            home = max(matrix.holders, key=matrix.holders.__getitem__, default=-1)
            if quota[home]:
                matrix.owner, quota[home] = home, quota[home] - 1
            else:
                moving.append(matrix)
        for matrix, rank in zip(moving, quota.elements(), strict=True):
            matrix.owner = rank


@dataclass
class _Round:
    room: int
    matrices: list[Matrix] = field(default_factory=list)
    owned: Counter[int] = field(default_factory=Counter)
    sent: Counter[int] = field(default_factory=Counter)

    def take(self, matrix: Matrix) -> bool:
        if self.owned[matrix.owner] + matrix.count > self.room or any(
            self.sent[rank] + count > 2 * self.room for rank, count in matrix.holders.items()
        ):
            return False
        self.matrices.append(matrix)
        self.owned[matrix.owner] += matrix.count
        self.sent.update(matrix.holders)
        return True


def into_rounds(matrices: list[Matrix], room: int) -> list[list[Matrix]]:
    """Groups in which no rank updates more than `room` elements, or sends more than twice that.

    A larger matrix widens its round, so that the other ranks have work while its owner does.
    """
    rounds: list[_Round] = []
    reached: Counter[int] = Counter()
    for matrix in sorted(matrices, key=lambda matrix: -matrix.count):
        while True:
            if reached[matrix.owner] == len(rounds):
                rounds.append(_Round(max(room, matrix.count)))
            if rounds[reached[matrix.owner]].take(matrix):
                break
            reached[matrix.owner] += 1
    return [each.matrices for each in rounds]


def _dearest_first(matrices: list[Matrix]) -> list[Matrix]:
    return sorted(matrices, key=lambda matrix: -matrix.cost)
