"""Real models on Tiny Shakespeare."""

import pytest
import torch
import yaml

from support.runs import Output, train

pytestmark = pytest.mark.slow


def write(folder, shared_data, **run):
    text = (shared_data / "shakespeare.txt").read_text()
    (folder / "train.txt").write_text(text[:1_000_000])
    (folder / "val.txt").write_text(text[1_000_000:][: run.pop("held_out")])
    run["data"] |= {"train": "train.txt", "validation": "val.txt"}
    (folder / "run.yaml").write_text(yaml.safe_dump({"run_dir": "out"} | run))
    return folder / "run.yaml"


@pytest.mark.full
def test_a_small_model_gets_below_two_nats_a_byte(tmp_path, shared_data):
    shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    run = write(
        tmp_path,
        shared_data,
        held_out=200_000,
        model={"config": {"model_type": "llama"} | shape},
        tokenizer="bytes",
        data={"seq_len": 64},
        optimizer={"lr": 4e-3},
        schedule={"warmup": 30, "min_lr": 2e-4},
        train={"steps": 700, "batch": 32},
    )
    train(run)
    assert Output(tmp_path / "out").metrics()[-1]["val_loss"] < 2.0


def test_smollm2_starts_at_the_loss_that_transformers_computes_and_improves(tmp_path, shared_data):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, length = "HuggingFaceTB/SmolLM2-135M", 128
    run = write(
        tmp_path,
        shared_data,
        held_out=1500,
        model={"pretrained": name},
        data={"seq_len": length},
        optimizer={"lr": 5e-5},
        train={"steps": 4, "batch": 2, "precision": "fp32"},
        eval={"at_start": True},
    )
    train(run)
    first, *_, last = Output(tmp_path / "out").metrics()

    @torch.no_grad()
    def loss_by_transformers(source):
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
            AutoTokenizer.from_pretrained(source),
        )
        ids = torch.tensor([*tokenizer((tmp_path / "val.txt").read_text()).input_ids, tokenizer.eos_token_id])
        rows = ids.unfold(0, length + 1, length)
        return float(model(rows, labels=rows.contiguous()).loss)

    assert first["step"] == 0 and first["val_loss"] == pytest.approx(loss_by_transformers(name), abs=1e-4)
    assert last["val_loss"] == pytest.approx(loss_by_transformers(tmp_path / "out/final"), abs=1e-4)
    assert last["val_loss"] < first["val_loss"] - 0.02
