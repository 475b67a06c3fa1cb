"""The `train`, `eval` and `guard` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, field_validator, model_validator

from shardline.config.values import BigCount, Count, CountOrAuto, Duration, Section, Switch, Texts, Whole


def _stage(value: Any) -> int | str:
    word = str(value).lower()
    if word not in ("auto", "0", "1", "2", "3"):
        raise ValueError("expected auto, 0, 1, 2 or 3")
    return word if word == "auto" else int(word)


Stage = Annotated[
    int | Literal["auto"], PlainValidator(_stage), WithJsonSchema({"enum": ["auto", 0, 1, 2, 3]})
]


class Train(Section):
    steps: BigCount | None = None
    """The run's length in optimizer steps. Set one of `steps`, `epochs` and `tokens`."""
    epochs: float | None = Field(None, gt=0)
    """The run's length in passes over the data."""
    tokens: BigCount | None = None
    """The run's length in tokens, such as `20B`: those that the model reads, without padding."""
    batch: Count
    """Samples per optimizer step over all ranks. It is fixed for the life of the run."""
    micro_batch: CountOrAuto = "auto"
    """Samples per forward pass on one rank. `auto` also shrinks it when memory runs out."""
    precision: Literal["auto", "bf16", "fp16", "fp32", "fp8"] = "auto"
    """`auto` is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU."""
    zero: Stage = "auto"
    """The ZeRO stage: 1 splits the optimizer state over the ranks, 2 also gradients, 3 also weights."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer state in host memory, or with `all` (ZeRO-3) the weights too."""
    activation_checkpointing: Literal["auto", "none", "selective", "full"] = "auto"
    """What the backward pass recomputes: `selective` keeps the matrix products, `full` only block inputs."""
    compile: Switch = "auto"
    """Compile each block. `auto` does so on a GPU below ZeRO-3."""
    fused_loss: Switch = "auto"
    """Compute head and loss in chunks, never holding all logits. `auto` does where the model allows."""
    deterministic: bool = False
    """Use only deterministic GPU kernels, so that a resume is bit-identical there too."""
    max_time: Duration | None = None
    """Save and exit 75 before the command has run this long."""

    @field_validator("offload", "activation_checkpointing", mode="before")
    @classmethod
    def _from_switch(cls, value: Any, info: Any) -> Any:
        on = "optimizer" if info.field_name == "offload" else "full"
        return {"true": on, "false": "none"}.get(str(value).lower(), value)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [key for key in ("steps", "epochs", "tokens") if getattr(self, key)]
        if len(given) != 1:
            raise ValueError(
                f"set exactly one of steps, epochs and tokens (found {' and '.join(given) or 'none'})"
            )
        if self.offload == "optimizer" and self.zero == 0:
            raise ValueError("offload needs a ZeRO stage of 1 or more; raise zero or set it to auto")
        if self.offload == "all" and self.zero not in ("auto", 3):
            raise ValueError("offload: all needs zero: 3; set that, or use offload: optimizer")
        return self


class Eval(Section):
    every: Count | None = None
    """Steps between evaluations. There is always one at the last step, given `data.validation`."""
    samples: Count | None = None
    """How many validation samples to score, always the same ones. The default is all."""
    at_start: bool = False
    """Also evaluate the initial weights, logged as step 0."""
    prompts: Texts = []
    """Texts that the model continues at each evaluation."""
    new_tokens: Count = 64
    """The longest continuation of a prompt."""


class Guard(Section):
    rollback: bool = False
    """When the loss diverges, go back to the last healthy checkpoint and skip the offending samples."""
    max_rollbacks: Whole = 3
    """One more divergence than this ends the run with exit 78."""
    spike: float = Field(1.5, gt=1)
    """A step is suspect when its loss is not finite, or this many times the recent average."""
    patience: Count = 20
    """This many suspect steps in a row are a divergence."""
    max_failures: Count = 3
    """This many failures in a row with no new checkpoint end the run with exit 78."""
    hang_timeout: Duration = Field("10m", validate_default=True)
    """Restart when a rank makes no progress for this long."""
    slow_timeout: Duration = Field("2h", validate_default=True)
    """The same limit for what may take long: starting, compiling, restoring and saving."""
    join_timeout: Duration = Field("30m", validate_default=True)
    """How long a node waits for the others."""
    lease: Duration = Field("30s", validate_default=True)
    """A job that has been silent for this long counts as dead, and another may take the run folder."""
