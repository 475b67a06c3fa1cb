"""What one forward pass takes."""

from dataclasses import dataclass

import torch

IGNORE = -100


@dataclass(frozen=True)
class MicroBatch:
    inputs: torch.Tensor
    """Token ids, [rows, length]. Short rows are padded on the right, so they need no attention mask."""
    targets: torch.Tensor
    """The id to predict at each input, or IGNORE."""
    positions: torch.Tensor | None = None
    """Only when examples are packed, into a single row: each token's position in its example."""
    borders: torch.Tensor | None = None
    """With `positions`: int32 offsets of the examples in the row, from 0 to its length."""
    longest: int = 0
    """With `positions`: the length of the longest example."""
