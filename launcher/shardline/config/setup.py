"""How an attempt lays the work out on its machines, with every `auto` decided."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Setup:
    device: Literal["cpu", "cuda"]
    """ROCm goes by the name cuda in torch."""
    world: int
    micro_batch: int
    precision: Literal["bf16", "fp16", "fp32", "fp8"]
    zero: int
    offload: Literal["none", "optimizer", "all"]
    activation_checkpointing: Literal["none", "selective", "full"]
    compile: bool
