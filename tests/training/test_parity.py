"""The real command against a plain PyTorch loop that shares no code with it."""

import math

import numpy as np
import pytest
import torch

from support.runs import Output, tokens, train, write_run

pytestmark = pytest.mark.slow

PAD, BATCH, LENGTH, ROWS, WARMUP = 61, 7, 12, 52, 3
STEPS = math.ceil(2 * ROWS / BATCH)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A run file for a small Llama on rows with uneven padding, and what plain PyTorch makes of it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("parity")
    torch.manual_seed(0)
    shape = {"hidden_size": 24, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, tie_word_embeddings=True, **shape))
    model.save_pretrained(folder / "llama")
    rows = tokens((ROWS + 9) * (LENGTH + 1)).reshape(-1, LENGTH + 1)
    for index, row in enumerate(rows):
        row[2 + 5 * index % LENGTH :] = PAD
    np.save(folder / "train.npy", rows[:ROWS])
    np.save(folder / "val.npy", rows[ROWS:])
    run = write_run(
        folder,
        model={"factory": None, "pretrained": "llama"},
        data={
            "train": "train.npy",
            "validation": "val.npy",
            "dtype": None,
            "seq_len": LENGTH,
            "shuffle": "none",
            "pad_id": PAD,
        },
        optimizer={"clip": 0.8},
        schedule={"warmup": WARMUP, "min_lr": 1e-3},
        train={"steps": None, "epochs": 2, "precision": "fp32"},
    )

    def score(ids):
        ids = torch.from_numpy(ids.astype(np.int64))
        logits, targets = model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten()
        accuracy = (logits.argmax(-1) == targets)[targets != PAD].float().mean()
        return torch.nn.functional.cross_entropy(logits, targets, ignore_index=PAD), float(accuracy)

    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decay], "weight_decay": 0.1 * decay}
        for decay in (True, False)
    ]
    optimizer, lines = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step, batch in enumerate(np.split(np.tile(rows[:ROWS], (2, 1)), range(BATCH, 2 * ROWS, BATCH)), 1):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        lr = 0.01 * step / WARMUP if step <= WARMUP else 1e-3 + 9e-3 * cosine
        for group in optimizer.param_groups:
            group["lr"] = lr
        loss = score(batch)[0]
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.8)
        optimizer.step()
        optimizer.zero_grad()
        lines.append({"step": step, "loss": loss.item(), "lr": lr, "grad_norm": float(norm)})
    loss, accuracy = score(rows[ROWS:])
    lines[-1] |= {
        "val_loss": loss.item(),
        "val_accuracy": accuracy,
        "tokens": 2 * int((rows[:ROWS, 1:] != PAD).sum()),
    }
    return run, lines, model


CI = [(3, 3, "full"), (1, 2, "selective")]
REST = [(zero, ranks, "none") for zero in range(4) for ranks in (1, 2, 3)]


@pytest.mark.parametrize(
    ("zero", "ranks", "recompute"), CI + [pytest.param(*c, marks=pytest.mark.full) for c in REST]
)
def test_every_step_matches_plain_pytorch_and_final_loads(plain, tmp_path, zero, ranks, recompute):
    from transformers import AutoModelForCausalLM

    run, expected, model = plain
    layout = (
        f"train.zero={zero}",
        f"resources.per_node={ranks}",
        f"train.activation_checkpointing={recompute}",
    )
    train(run, f"run_dir={tmp_path}/out", *layout)
    assert max(line["grad_norm"] for line in expected) > 0.8
    for line, wanted in zip(Output(tmp_path / "out").metrics(), expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "out/final")
    torch.testing.assert_close(final.state_dict(), model.state_dict(), atol=1e-3, rtol=0)
