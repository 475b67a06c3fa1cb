"""A transformers model and its initial weights, of which only one layer's is in memory at a time."""

import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.initialization import guard_torch_init_functions
from transformers.pytorch_utils import Conv1D

from shardline import hub
from shardline.config.schema import Run
from shardline_training.model.hf.conversion import converted
from shardline_training.model.hf.predictor import TransformersPredictor
from shardline_training.model.hf.skeleton import (
    check_length,
    compute_buffers,
    freeze_other_modalities,
    skeleton,
)
from shardline_training.model.matching import Outline, listing, matched, unwrapped
from shardline_training.model.state import distinct_tensors, seeded
from shardline_training.model.weight_files import Stored, open_weights

log = logging.getLogger(__name__)

# Older releases of transformers saved these constants among the weights.
RETIRED = r"rotary_emb\.inv_freq$|position_ids$|\.(attn|attention)\.(masked_bias|bias|causal_mask)$"


class TransformersOrigin:
    def __init__(self, run: Run, dtype: torch.dtype) -> None:
        self.run, self.dtype = run, dtype

    def construct(self) -> nn.Module:
        attention = self.run.model.attention
        model = skeleton(self.run, self.dtype, None if attention == "auto" else attention)
        check_length(model, self.run.data.seq_len)
        with seeded(self.run.seed, "buffers"):
            compute_buffers(model)
        freeze_other_modalities(model)
        return model

    def predictor(self, model: nn.Module) -> TransformersPredictor:
        return TransformersPredictor(model, self.run)

    def initial(self) -> dict[str, Stored]:
        model = skeleton(self.run)
        source = self.run.model.weights or hub.model_folder(self.run)
        stored = self._stored(model, Path(source)) if source else {}
        left = {name: tuple(t.shape) for name, t in distinct_tensors(model).items() if name not in stored}
        if left:
            with seeded(self.run.seed, "buffers"):
                compute_buffers(model)
        draw = partial(_random, model, self.run.seed)
        return stored | {name: Stored(shape, partial(draw, name)) for name, shape in left.items()}

    def _stored(self, model: Any, path: Path) -> dict[str, Stored]:
        outline = Outline(model)
        stored = converted(unwrapped(open_weights(path), outline.first), model, path)
        may_lack = list(model._keys_to_ignore_on_load_missing or ())
        may_add = [RETIRED, *(model._keys_to_ignore_on_load_unexpected or ())]

        def excused(name: str) -> bool:
            return any(re.search(pattern, name) for pattern in (may_add if name in stored else may_lack))

        unused = [name for name in stored if name not in outline.first and not excused(name)]
        # A published model often comes with parts that its causal LM lacks, such as a vision tower.
        if unused and not self.run.model.weights and len(unused) < len(stored):
            log.warning("The model has no use for these weights in %s:\n%s", path, listing(unused))
            for name in unused:
                del stored[name]
        return matched(stored, outline, path, excused)

    def forget(self) -> None:
        pass


def _random(model: Any, seed: int, name: str) -> Tensor:
    """Runs the architecture's own initialization, with only this tensor's module in real memory."""
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    empty = {key: parameter for key, parameter in module._parameters.items() if parameter is not None}
    for other, parameter in empty.items():
        real = module._parameters[other] = nn.Parameter(torch.zeros_like(parameter, device="cpu"), False)
        real._is_hf_initialized = other != key  # type: ignore[attr-defined]
    with seeded(seed, name), torch.no_grad(), guard_torch_init_functions():
        # A module that contains this one may have the last word, as GPT-2's blocks do.
        for authority, part in reversed(_lineage(model, path)):
            authority._init_weights(part)
        tensor = getattr(module, key).detach()
        # The first GPT leaves this to the layer's constructor.
        if isinstance(module, Conv1D) and key == "weight" and not tensor.any():
            tensor.normal_(std=0.02)
    module._parameters.update(empty)
    return tensor


def _lineage(model: Any, path: str) -> list[tuple[Any, nn.Module]]:
    """The modules from the root down to `path`, each with the model whose rules initialize it."""
    lineage = [(model, model)]
    for name in filter(None, path.split(".")):
        authority, parent = lineage[-1]
        child = parent.get_submodule(name)
        lineage.append((child if isinstance(child, PreTrainedModel) else authority, child))
    return lineage
