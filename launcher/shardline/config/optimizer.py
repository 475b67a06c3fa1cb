"""The `optimizer` section."""

from typing import Annotated, Literal

from pydantic import Field

from shardline.config.values import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Section):
    name: Literal["adamw"] = "adamw"
    """The update rule."""
    lr: float = Field(3e-4, gt=0)
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Decay rates of the first and second moments."""
    eps: float = Field(1e-8, gt=0)
    """Added to the denominator of the update."""
    weight_decay: float = Field(0.1, ge=0)
    """Strength of the weight decay."""
    decay_on: Literal["matrices", "all"] = "matrices"
    """`matrices` spares the 1-D parameters, such as biases and norms."""
    clip: float = Field(1.0, ge=0)
    """The largest gradient norm; 0 turns clipping off."""
