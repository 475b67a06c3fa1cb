import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.examples import Example
from support.runs import Output, shardline, tokens

pytestmark = pytest.mark.slow

ARGS = {"vocab_size": 64, "context": 16, "width": 32, "layers": 2, "heads": 2, "dropout": 0.1}
STEPS = 100


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """So little to train on that the validation loss falls, and then rises again."""
    folder = tmp_path_factory.mktemp("packed")
    (folder / "data").mkdir()
    tokens(16 * 16 + 1).tofile(folder / "data" / "train.bin")
    tokens(24 * 16 + 1, seed=1).tofile(folder / "data" / "val.bin")
    return Example(
        "packed-tokens",
        folder,
        f"model.args={ARGS}",
        "model.vocab_size=64",
        "data.seq_len=16",
        "optimizer.lr=0.02",
        "schedule.warmup=5",
        f"train.steps={STEPS}",
        "train.batch=8",
        "train.micro_batch=4",
        "eval={every: 10, samples: 24}",
        "checkpoint.every=10",
    )


@pytest.fixture(scope="module")
def resumed(example):
    return example.through_an_interruption(13)


@pytest.fixture(scope="module")
def best(resumed):
    return min((line for line in resumed.metrics() if "val_loss" in line), key=lambda line: line["val_loss"])


def test_an_interruption_changes_nothing(example, resumed):
    resumed.assert_identical_to(example.finish("straight", "checkpoint.mirror=null"))


def test_the_best_and_the_latest_are_kept_verified_and_mirrored(example, resumed, best):
    mirror = Output(example.folder / "mirror" / "packed-tokens")
    assert best["step"] < STEPS
    assert resumed.saved() == mirror.saved() == [best["step"], STEPS]
    assert shardline("verify", resumed.path).returncode == 0
    mirror.assert_identical_to(resumed)
    assert mirror.weights("best") == resumed.weights("best") != resumed.weights()


def test_best_loads_into_the_users_class_and_scores_as_logged_without_the_pad_id(example, resumed, best):
    model = runpy.run_path(example.folder / "model.py")["Transformer"](**ARGS).eval()
    model.load_state_dict(load_file(resumed.path / "best" / "model.safetensors"))
    ids = torch.from_numpy(np.fromfile(example.folder / "data" / "val.bin", np.uint16).astype(np.int64))
    assert (ids[1:] == 0).any()
    hidden, head = model(ids[:-1].view(-1, 16))
    loss = torch.nn.functional.cross_entropy((hidden @ head.T).flatten(0, 1), ids[1:], ignore_index=0)
    assert loss.item() == pytest.approx(best["val_loss"], abs=1e-4)
