"""torchtitan's own Trainer and Llama: compiled, with its chunked loss, and no recomputation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import MagicMock

import torch
from trial import GPU, OPTIMIZER, Trial, pose_as_one_rank


def _rehearse_on_cpu() -> None:
    """torchtitan takes a GPU for granted. This stands in for its device calls, so the script can be tried."""
    from torchtitan.tools import utils

    device = MagicMock()
    device.get_device_name.return_value = "cpu"
    device.get_device_properties.return_value.total_memory = 1
    device.current_device.return_value = 0
    device.memory_stats.return_value = {}
    utils.device_type, utils.device_module = "cpu", device
    utils.get_local_device = lambda: torch.device("cpu")


def model_spec(trial: Trial) -> Any:
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    shape, spec = trial["config"], llama3.model_registry("1B")
    vocab, width, heads = shape["vocab_size"], shape["hidden_size"], shape["num_attention_heads"]
    layers = llama3._build_llama3_layers(
        n_layers=shape["num_hidden_layers"],
        dim=width,
        n_heads=heads,
        n_kv_heads=shape["num_key_value_heads"],
        hidden_dim=shape["intermediate_size"],
        rope=llama3.ComplexRoPE.Config(dim=width // heads, max_seq_len=trial["seq_len"]),
        attn_backend="flex",
    )
    # Its default masks between documents. Here no one does, and plain causal attention is quicker.
    for layer in layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    model = replace(
        spec.model,
        dim=width,
        vocab_size=vocab,
        tok_embeddings=replace(spec.model.tok_embeddings, num_embeddings=vocab, embedding_dim=width),
        norm=replace(spec.model.norm, normalized_shape=width),
        lm_head=replace(spec.model.lm_head, in_features=width, out_features=vocab),
        layers=layers,
    )
    return replace(spec, model=model)


def main() -> None:
    trial = Trial()
    pose_as_one_rank()
    if not GPU:
        _rehearse_on_cpu()
    # It shortens its timeouts after the first step, with a function that torch 2.13 lacks.
    vars(torch.distributed).setdefault("set_timeout", lambda timeout, group: None)
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
    from torchtitan.config import CompileConfig, Configurable, TrainingConfig
    from torchtitan.trainer import Trainer

    class NoTokenizer(Configurable):
        @dataclass(kw_only=True, slots=True)
        class Config(Configurable.Config):
            pass

        def __init__(self, config: Config, **_: Any) -> None:
            """The samples are tokens already."""

    class Samples(BaseDataLoader):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseDataLoader.Config):
            pass

        def __init__(self, config: Config, **_: Any) -> None:
            self.batches = trial.micro_batches()

        def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
            positions = torch.arange(trial["seq_len"]).repeat(trial["micro_batch"], 1)
            return (({"input": inputs, "positions": positions}, targets) for inputs, targets in self.batches)

        def state_dict(self) -> dict[str, Any]:
            return {}

        def load_state_dict(self, state: dict[str, Any]) -> None:
            """No checkpoint is ever loaded."""

    class Timed(Trainer):
        def train_step(self, data: Any) -> None:
            super().train_step(data)
            trial.after_step(self.step)

    config = Trainer.Config(
        model_spec=model_spec(trial),
        tokenizer=NoTokenizer.Config(),
        dataloader=Samples.Config(),
        loss=ChunkedLossWrapper.Config(
            loss_fn=CrossEntropyLoss.Config(global_vocab_size=trial["config"]["vocab_size"])
        ),
        optimizer=default_adamw(lr=OPTIMIZER["lr"]),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
        training=TrainingConfig(
            local_batch_size=trial["micro_batch"],
            global_batch_size=trial["batch"],
            seq_len=trial["seq_len"],
            steps=trial["steps"],
            disable_cuda_graphs=not trial["cuda_graphs"],
        ),
        activation_checkpoint=None,
        compile=CompileConfig(enable=True),
    )
    Timed(config).train()


if __name__ == "__main__":
    main()
