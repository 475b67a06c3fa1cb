"""The run file's `optimizer` section to an update rule."""

import torch

from shardline.config.optimizer import Optimizer
from shardline_training.optim.adamw import AdamW
from shardline_training.optim.partition import Partition, Rule


def build_rule(
    settings: Optimizer, partitions: list[Partition], learner: torch.nn.Module, device: torch.device
) -> Rule:
    return AdamW(settings, partitions)
