"""Puts Shardline's attention into a transformers model, where it computes the same.

transformers builds no mask for an attention function that it doesn't know. That saves the mask's quadratic
memory, and the wait on the device with which transformers looks for packed examples in each batch.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from shardline_training.model.attention import Options, Packing, attend, varlen_works

NAME, SURVEY = "shardline", "shardline_survey"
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


def may_replace(model: Any) -> bool:
    """A model that works with flash attention is one that can do without masks."""
    config = model.config.get_text_config(decoder=True)
    return bool(
        getattr(model.get_decoder(), "_supports_flash_attn", model._supports_flash_attn)
        and set(getattr(config, "layer_types", None) or ()) <= LAYER_TYPES
        and getattr(config, "is_causal", True)
        and not getattr(config, "attention_chunk_size", None)
    )


def switch(model: Any, name: str) -> None:
    # Setting it on the outer config of a model with several modalities reaches the inner ones.
    model.config._attn_implementation = name


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    shardline_packing: Packing | None = None,
    shardline_varlen: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    options = Options(scaling, sliding_window or None, softcap, dropout)
    return attend(query, key, value, options, shardline_packing, shardline_varlen), None


AttentionInterface.register(NAME, _attention)


class Survey:
    """What a model asks of its attention function in one forward pass."""

    def __init__(self, model: Any, forward: Callable[[], Any]) -> None:
        self.config = model.config.get_text_config(decoder=True)
        self.plain = True
        self.windows: set[int | None] = set()
        self.queries: list[Tensor] = []
        self.values: list[Tensor] = []
        before = self.config._attn_implementation
        AttentionInterface.register(SURVEY, self._record)
        switch(model, SURVEY)
        try:
            self.output = forward()
        except (TypeError, AttributeError, ValueError, KeyError):  # It can't do without its mask.
            self.plain = False
        finally:
            switch(model, before)
            AttentionInterface.register(SURVEY, _attention)

    def _record(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **given: Any,
    ) -> tuple[Tensor, None]:
        causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
        # Sinks and position biases come as further tensors.
        extras = [name for name, extra in given.items() if isinstance(extra, Tensor) and name not in HARMLESS]
        self.plain &= causal and attention_mask is None and not extras and query.shape[2] == key.shape[2]
        self.plain &= "shardline_packing" in given
        self.windows.add(given.get("sliding_window") or None)
        self.queries.append(query)
        self.values.append(value)
        return _attention(module, query, key, value, **given)

    def approves(self) -> bool:
        """Whether each layer is plainly causal, and names the window that its mask would have had."""
        window = getattr(self.config, "sliding_window", None) or None
        expected = {window}
        if types := getattr(self.config, "layer_types", None):
            kinds = {kind for kind in types if kind.endswith("attention") and kind != "linear_attention"}
            expected = {window if kind == "sliding_attention" else None for kind in kinds}
        return self.plain and bool(self.windows) and self.windows == expected

    def varlen(self) -> bool:
        kinds = {(q.shape[-1], v.shape[-1]): (q, v) for q, v in zip(self.queries, self.values, strict=True)}
        return all(varlen_works(query, value) for query, value in kinds.values())
