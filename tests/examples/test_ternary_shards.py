import json
import math

import pytest
import torch
from safetensors.torch import load_file

from support.examples import Example
from support.runs import shardline, tokens

pytestmark = pytest.mark.slow

SHARDS, ROWS, BATCH = 11, 20, 4
STEPS = SHARDS * ROWS // BATCH


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ternary")
    (folder / "data").mkdir()
    for shard in range(1, SHARDS + 1):
        rows = torch.from_numpy(tokens(ROWS * 17, shard).astype("int64")).view(ROWS, 17)
        torch.save(rows, folder / "data" / f"chunk_{shard}.pt")
    return Example(
        "ternary-shards",
        folder,
        "model.args={vocab_size: 64, width: 32, layers: 2, heads: 2, hidden: 48}",
        "model.vocab_size=64",
        "data.seq_len=16",
        "optimizer.lr=0.005",
        f"train.batch={BATCH}",
        "train.micro_batch=2",
        "resources.per_node=1",
    )


@pytest.fixture(scope="module")
def straight(example):
    return example.finish("straight", "checkpoint.export=shard")


def test_it_learns_and_saves_after_each_shard(straight):
    metrics = straight.metrics()
    assert metrics[-1]["loss"] < 0.6 * metrics[0]["loss"]
    assert [event["step"] for event in straight.events("save")] == list(range(5, STEPS + 1, 5))
    assert [line["shard"] for line in metrics] == [step // 5 + 1 for step in range(STEPS)]


def test_logs_and_status_name_the_shard(straight):
    assert f"step 47/{STEPS}  shard 10/11" in (straight.path / "logs" / "train.log").read_text()
    status = json.loads(shardline("status", "--json", straight.path).stdout)
    assert (status["shard"], status["shards"]) == (SHARDS, SHARDS)


def test_an_interruption_changes_nothing(example, straight):
    example.through_an_interruption(7).assert_identical_to(straight)


def test_weights_from_one_shard_start_the_next_at_its_point_of_the_schedule(example, straight):
    weights = load_file(straight.path / "exports" / "step-00000045" / "model.safetensors")
    torch.save(weights, example.folder / "shard_9.pt")
    late = example.finish("late", "model.weights=shard_9.pt", "data.start_shard=10").metrics()
    assert [line["step"] for line in late] == list(range(46, STEPS + 1))
    warmup = 3
    rates = [0.0025 * (1 + math.cos(math.pi * (line["step"] - warmup) / (STEPS - warmup))) for line in late]
    assert [line["lr"] for line in late] == pytest.approx(rates)
    assert (late[0]["shard"], late[0]["loss"]) == (10, straight.metrics()[45]["loss"])


@pytest.mark.full
def test_a_constant_rate_on_two_ranks_at_zero_3(example):
    layout = ("resources.per_node=2", "train.zero=3", "schedule={name: constant}")
    example.interrupt("sharded", 7, *layout)
    metrics = example.finish("sharded", "schedule={name: constant}").metrics()
    assert [(line["step"], line["lr"]) for line in metrics] == [(step + 1, 0.005) for step in range(STEPS)]
    assert metrics[-1]["loss"] < 0.6 * metrics[0]["loss"]
