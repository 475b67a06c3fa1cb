"""Decides the settings that the run file leaves to `auto`."""

import torch

from shardline.config.schema import Run
from shardline.config.setup import Setup


def hardware_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def choose_setup(run: Run, device: torch.device, world: int) -> Setup:
    """Called on rank 0 alone, before the model is built."""
    train, gpu = run.train, device.type == "cuda"
    precision = train.precision
    if precision == "auto":
        precision = "fp32" if not gpu else "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
    zero = (
        {"none": int(world > 1), "optimizer": 2, "all": 3}[train.offload]
        if train.zero == "auto"
        else train.zero
    )
    share = -(-train.batch // world)
    passes = -(-share // max((16384 if gpu else 4096) // run.data.seq_len, 1))
    return Setup(
        device="cuda" if gpu else "cpu",
        world=world,
        micro_batch=-(-share // passes) if train.micro_batch == "auto" else min(train.micro_batch, share),
        precision=precision,
        zero=zero,
        offload=train.offload,
        activation_checkpointing="none"
        if train.activation_checkpointing == "auto"
        else train.activation_checkpointing,
        compile=gpu and zero < 3 if train.compile == "auto" else train.compile,
    )
