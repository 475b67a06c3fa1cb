"""The transformers Trainer, with or without DeepSpeed, Liger, peft and compile."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from trial import GPU, IGNORE, OPTIMIZER, Trial, pose_as_one_rank

DEEPSPEED = {
    "zero_optimization": {"stage": 1},
    "bf16": {"enabled": "auto"},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


class Stopwatch(TrainerCallback):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trial.after_step(state.global_step)


def collate(rows: list[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Padding is on the right, so there is no mask, which would rule the flash kernel out."""
    inputs, targets = (torch.stack(column) for column in zip(*rows, strict=True))
    # The model shifts its labels itself, and so loses each row's last target.
    return {"input_ids": inputs, "labels": torch.nn.functional.pad(targets[:, :-1], (1, 0), value=IGNORE)}


def main() -> None:
    trial = Trial()
    half = trial["precision"] == "bf16"
    if trial["deepspeed"]:
        pose_as_one_rank()
        if not GPU:
            _deepspeed_on_cpu()
    config = AutoConfig.for_model(**trial["config"], use_cache=False)
    with torch.device("cuda" if GPU else "cpu"):
        frozen_half = trial["lora"] and half
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if frozen_half else torch.float32
        )
    if lora := trial["lora"]:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(
            task_type="CAUSAL_LM", r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear"
        )
        model = get_peft_model(model, adapters)
    arguments = TrainingArguments(
        output_dir="trainer",
        max_steps=trial["steps"],
        per_device_train_batch_size=trial["micro_batch"],
        gradient_accumulation_steps=trial.passes,
        train_sampling_strategy="sequential",
        learning_rate=OPTIMIZER["lr"],
        adam_beta2=OPTIMIZER["betas"][1],
        weight_decay=OPTIMIZER["weight_decay"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=half,
        use_cpu=not GPU,
        torch_compile=bool(trial["compile"]),
        use_liger_kernel=bool(trial["liger"]),
        deepspeed=DEEPSPEED if trial["deepspeed"] else None,
        # Looking for NaNs in the logged loss would wait for the device in each pass.
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=GPU,
    )
    rows = [row for batch in trial.micro_batches() for row in zip(*batch, strict=True)]
    Trainer(model, arguments, collate, rows, callbacks=[Stopwatch(trial)]).train()


def _deepspeed_on_cpu() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It would compile a shared-memory op for a minute, which one rank has no use for.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")


if __name__ == "__main__":
    main()
