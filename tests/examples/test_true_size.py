"""The example files describe the real jobs. The other tests here shrink them."""

import runpy

import pytest
import torch

from shardline.config.load import load_run
from support.examples import EXAMPLES


def example(name):
    return load_run(EXAMPLES / name / "run.yaml")


def passes(run):
    return run.train.batch / (run.train.micro_batch * run.resources.nodes * run.resources.per_node)


def built(run, **changes):
    file, name = run.model.factory.rsplit(":", 1)
    return runpy.run_path(file)[name](**run.model.args | changes)


def test_the_batches_are_those_of_the_scripts():
    ternary, packed = example("ternary-shards"), example("packed-tokens")
    assert (ternary.train.micro_batch, passes(ternary)) == (8, 24)
    assert (packed.train.micro_batch, passes(packed)) == (16, 4)


@pytest.mark.parametrize(("name", "millions"), [("ternary-shards", 3028), ("packed-tokens", 337)])
def test_the_models_have_their_stated_size(name, millions):
    with torch.device("meta"):
        model = built(example(name))
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions


@pytest.mark.parametrize("name", ["ternary-shards", "packed-tokens"])
def test_the_models_do_not_see_later_tokens(name):
    narrow = {"hidden": 32} if name == "ternary-shards" else {}
    model = built(example(name), vocab_size=50, width=16, layers=2, heads=2, **narrow)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]))[0]
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[3], second[3])


def test_a_ternary_layer_computes_with_three_values_and_trains_all_its_weights():
    layer = runpy.run_path(EXAMPLES / "ternary-shards" / "model.py")["TernaryLinear"](8, 30)
    used = layer(torch.eye(8))
    assert (used / used.max()).unique().tolist() == [-1, 0, 1]
    used.sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones(30, 8))
