"""A plain PyTorch loop: fp32 weights under autocast, fused AdamW, and model and loss compiled as one."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM
from trial import GPU, OPTIMIZER, Trial


def main() -> None:
    trial, device = Trial(), "cuda" if GPU else "cpu"
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**trial["config"]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **OPTIMIZER)

    @torch.compile
    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=trial["precision"] == "bf16"):
            logits = model(input_ids=inputs, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten()) / trial.passes

    for number, batch in enumerate(trial.micro_batches(), 1):
        loss_of(*(tensor.to(device, non_blocking=True) for tensor in batch)).backward()
        if number % trial.passes == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            trial.after_step(number // trial.passes)


if __name__ == "__main__":
    main()
