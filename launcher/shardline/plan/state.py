"""The size of the optimizer's state, and of what a run stores."""

from shardline.config import optimizer_state
from shardline.config.optimizer import Optimizer
from shardline.config.schema import Run
from shardline.plan.footprint import Footprint, item_bytes


def state_bytes(model: Footprint, optimizer: Optimizer) -> tuple[int, int]:
    """The state that ZeRO-0 holds on every rank, and the state that has one owner at any stage."""
    totals = {False: 0, True: 0}
    for weight in model.weights:
        if weight.trainable:
            given = optimizer, weight.shape, not weight.table
            totals[optimizer_state.has_owner(*given)] += weight.copies * optimizer_state.state_bytes(*given)
    return totals[False], totals[True]


def workspace_bytes(model: Footprint, optimizer: Optimizer) -> int:
    """What a whole-matrix optimizer borrows during an update. A small model does not fill its buffers."""
    trained = [weight for weight in model.weights if weight.trainable]
    needs = [optimizer_state.workspace_bytes(optimizer, w.shape, not w.table) for w in trained]
    return min(max(needs, default=0), 4 * 4 * model.largest(True) + 2 * model.trainable)


def export_bytes(model: Footprint, run: Run, precision: str) -> int:
    """fp32 masters and frozen weights. A LoRA run stores its adapters alone."""
    frozen = 0 if run.model.lora else model.parameters - model.trainable
    return 4 * model.trainable + item_bytes(precision) * frozen


def checkpoint_bytes(model: Footprint, run: Run, precision: str) -> int:
    return export_bytes(model, run, precision) + sum(state_bytes(model, run.optimizer))
