"""A model's repeated blocks: finding them, recomputing their activations and compiling them."""

from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardline.errors import UserError
from shardline_training.model import selective

# These only hold modules, and are never called.
HOLDERS = (nn.ModuleList, nn.ModuleDict)


def find_blocks(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    """The outermost modules that `patterns` name by class or path; with no patterns, those that repeat."""
    found: dict[str, nn.Module] = {}
    used: set[str] = set()

    def visit(parent: nn.Module, prefix: str) -> None:
        kinds = Counter(type(child) for child in parent.children())
        for name, child in parent.named_children():
            path = prefix + name
            if patterns:
                hits = {p for p in patterns if p == type(child).__name__ or fnmatchcase(path, p)}
                if isinstance(parent, HOLDERS):
                    hits |= {p for p in patterns if p + "." == prefix}
                chosen = bool(hits)
            else:
                repeats = isinstance(parent, (*HOLDERS, nn.Sequential)) or kinds[type(child)] > 1
                hits, chosen = set(), repeats and any(list(part.parameters()) for part in child.children())
            if chosen and not isinstance(child, HOLDERS):
                used.update(hits)
                if child not in found.values():
                    found[path] = child
            else:
                visit(child, f"{path}.")

    visit(model, "")
    if unused := [pattern for pattern in patterns if pattern not in used]:
        kinds = sorted(
            {type(m).__name__ for m in model.modules() if m is not model and not isinstance(m, HOLDERS)}
        )
        raise UserError(
            f"model.blocks: {unused[0]!r} names no block. Give a path such as `layers.*`, or one of the "
            f"model's classes: {', '.join(kinds)}."
        )
    return found


def tune(block: nn.Module, recompute: str, compiled: bool) -> None:
    """Replaces `forward` on the object. A wrapper module would change the names of the weights."""
    plain = training = block.forward
    if recompute != "none":
        training = _recomputed(plain, recompute == "selective")
    if compiled:
        training = torch.compile(training)

    def forward(*args: Any, **kwargs: Any) -> Any:
        # Evaluation and generation are too short to repay compiling for their modes and shapes.
        return (training if torch.is_grad_enabled() else plain)(*args, **kwargs)

    block.forward = forward


def _recomputed(plain: Callable[..., Any], keep_products: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"context_fn": selective.contexts} if keep_products else {}

    def forward(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(plain, *args, use_reentrant=False, **options, **kwargs)

    return forward
