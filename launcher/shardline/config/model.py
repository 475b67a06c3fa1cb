"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from shardline.config.values import TEXT, Count, FreeForm, Section, Texts, schema, typed


def _config(value: Any) -> str | dict[str, Any]:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict) and "model_type" in value:
        return typed(value) | {"model_type": str(value["model_type"]).lower()}
    raise ValueError("expected a config.json, a hub name, or a mapping with model_type (such as llama)")


class Lora(Section):
    rank: Count = 16
    """Rank of each adapter."""
    alpha: float = Field(32, gt=0)
    """An adapter's output is scaled by alpha / rank."""
    dropout: float = Field(0, ge=0, lt=1)
    """Dropout on an adapter's input."""
    targets: Texts = Field(["all-linear"], min_length=1)
    """Names of the layers to adapt, such as `[q_proj, v_proj]`. `all-linear` is every one but the head."""


class Model(Section):
    pretrained: str | None = None
    """A transformers causal LM: a hub name or a folder."""
    config: (
        Annotated[str | dict[str, Any], PlainValidator(_config), schema(TEXT, {"type": "object"})] | None
    ) = None
    """A transformers config, for random initial weights: a config.json, a hub name, or a mapping."""
    factory: str | None = None
    """`file.py:name`, a class or function that returns your own `nn.Module`."""
    args: FreeForm = {}
    """Keyword arguments for the factory."""
    code: Texts = []
    """Further files and folders that the factory imports."""
    output: Literal["logits", "hidden_and_head"] = "logits"
    """What your module returns. `hidden_and_head` (hidden states, head weight) allows the fused loss."""
    vocab_size: Count | None = None
    """The number of token ids, where no config or tokenizer tells."""
    revision: str | None = None
    """A hub branch, tag or commit. The first start pins the commit that it finds."""
    weights: str | None = None
    """Initial weights: a .safetensors or .pt file, or a folder such as an earlier run's `final/`."""
    blocks: Texts = []
    """What to recompute and compile, by class (`Block`) or path (`layers.*`). The default is what repeats."""
    attention: str = "auto"
    """For a transformers model: one of its attention implementations, such as `eager`, in place of ours."""
    lora: Lora | None = None
    """Train LoRA adapters over a frozen model."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        given = [key for key in ("pretrained", "config", "factory") if getattr(self, key)]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"set exactly one of pretrained, config and factory (found {found})")
        if self.factory and not self.factory.rpartition(":")[0].endswith(".py"):
            raise ValueError(f"factory is {self.factory!r}; write it as file.py:name")
        if not self.factory and (self.args or self.code or self.output != "logits"):
            raise ValueError("args, code and output apply only to a factory; remove them")
        if self.factory and self.attention != "auto":
            raise ValueError("attention applies only to a transformers model; remove it")
        return self

    @field_validator("attention")
    @classmethod
    def _lower_case(cls, name: str) -> str:
        return name if "/" in name else name.lower()
