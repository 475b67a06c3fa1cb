"""Puts Shardline's attention into a transformers model, where it computes the same.

transformers builds no mask for an attention function that it doesn't know. That saves the mask's quadratic
memory, and the wait on the device with which transformers looks for packed examples in each batch.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from shardline_training.model.attention import Options, Packing, attend, varlen_works

NAME = "shardline"
# Other kinds of attention layer keep their rule in the mask, where we would not see it.
LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "mamba",
    "conv",
    "attention",
    "mlp",
    "moe",
}
HARMLESS = {"position_ids", "cache_position"}


@dataclass
class Survey:
    """What a model asks of its attention function, seen in one forward pass."""

    windows: set[int | None] = field(default_factory=set)
    plain: bool = True
    heads: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)
    """A query and a value for each pair of widths."""

    def approves(self, config: Any) -> bool:
        """Whether each layer is plainly causal, and names the window that its mask would have had."""
        window, types = getattr(config, "sliding_window", None) or None, getattr(config, "layer_types", None)
        expected = {window}
        if types:
            kinds = {kind for kind in types if kind.endswith("attention") and kind != "linear_attention"}
            expected = {window if kind == "sliding_attention" else None for kind in kinds}
        return self.plain and self.windows == expected

    def varlen(self) -> bool:
        return all(varlen_works(query, value) for query, value in self.heads.values())


def may_replace(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    return bool(
        model._supports_attention_backend
        and model._supports_flash_attn
        and set(getattr(config, "layer_types", None) or ()) <= LAYER_TYPES
        and getattr(config, "is_causal", True)
        and not getattr(config, "attention_chunk_size", None)
    )


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    *,
    # These have no default: a layer that drops them on the way must fail the survey.
    shardline_packing: Packing | None,
    shardline_varlen: bool,
    shardline_survey: Survey | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    window = sliding_window or None
    if survey := shardline_survey:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        extras = [
            name for name, extra in others.items() if isinstance(extra, Tensor) and name not in HARMLESS
        ]
        survey.plain &= causal and attention_mask is None and not extras and query.shape[2] == key.shape[2]
        survey.windows.add(window)
        survey.heads[query.shape[-1], value.shape[-1]] = query, value
    options = Options(scaling, window, softcap, dropout)
    return attend(query, key, value, options, shardline_packing, shardline_varlen), None


AttentionInterface.register(NAME, _attention)
