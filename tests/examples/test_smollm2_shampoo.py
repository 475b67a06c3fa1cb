import json

import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardline.config.load import load_run
from shardline.data.corpus import open_corpus
from shardline.data.prepare import prepare
from support.examples import EXAMPLES, Example

pytestmark = pytest.mark.slow

TEXTS = [" ".join(f"{a} and {b} make {a + b}." for b in range(7)) for a in range(10, 22)]
LLAMA = (
    "{model_type: llama, hidden_size: 32, intermediate_size: 48, num_hidden_layers: 2, "
    "num_attention_heads: 2, tie_word_embeddings: true}"
)
# Each text of 125 bytes gives 124 targets, in three pieces.
STEPS_IN_EPOCH = len(TEXTS) * 3 // 3


def write_texts(folder, texts):
    (folder / "data").mkdir()
    for number, part in enumerate((texts[::2], texts[1::2])):
        lines = [json.dumps({"text": text}) + "\n" for text in part]
        (folder / "data" / f"part-{number}.jsonl").write_text("".join(lines))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shampoo")
    write_texts(folder, [*TEXTS, "Too short.", "x" * 99])
    return Example(
        "smollm2-shampoo",
        folder,
        f"model.config={LLAMA}",
        "tokenizer=bytes",
        "data.seq_len=48",
        "optimizer.lr=0.01",
        "optimizer.block_size=40",
        "optimizer.roots_from=3",
        "optimizer.roots_every=10",
        "train.batch=3",
        "train.compile=false",
    )


@pytest.fixture(scope="module")
def resumed(example):
    return example.through_an_interruption(4)


def test_an_interruption_between_two_roots_changes_nothing(example, resumed):
    resumed.assert_identical_to(example.finish("straight"))


def test_it_learns_from_every_token_of_the_long_texts_and_from_no_padding(resumed):
    first, *_, last = resumed.metrics()
    assert (last["step"], last["tokens"]) == (3 * STEPS_IN_EPOCH, 3 * sum(len(text) - 1 for text in TEXTS))
    assert last["loss"] < 0.4 * first["loss"] and last["lr"] == pytest.approx(5e-6)
    assert "loss: fused" in (resumed.path / "logs" / "train.log").read_text()


def test_each_epochs_weights_are_kept(resumed):
    exports = sorted(path.name for path in (resumed.path / "exports").iterdir())
    assert exports == [f"step-{epoch * STEPS_IN_EPOCH:08d}" for epoch in (1, 2, 3)]
    weights = [resumed.weights(f"exports/{name}") for name in exports]
    assert weights[0] != weights[1] != weights[2] == resumed.weights()


def test_tensorboard_has_each_layers_gradient_at_each_step(resumed):
    board = EventAccumulator(str(resumed.path / "tensorboard")).Reload()
    curves = [
        board.Scalars(f"gradient_norm/{name}") for name in load_file(resumed.path / "final/model.safetensors")
    ]
    for line, *points in zip(resumed.metrics(), *curves, strict=True):
        assert {point.step for point in points} == {line["step"]}
        assert sum(point.value**2 for point in points) ** 0.5 == pytest.approx(line["grad_norm"], rel=1e-4)


def test_the_real_tokenizer_cuts_a_text_into_pieces_with_no_special_tokens(tmp_path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = " ".join(TEXTS)
    write_texts(tmp_path, [text, "Too short."])
    overrides = [f"run_dir={tmp_path}/out", f"data.train={tmp_path}/data", "data.shuffle=none"]
    run = load_run(EXAMPLES / "smollm2-shampoo" / "run.yaml", overrides)
    prepare(run)
    stream = open_corpus(run).train
    ids = Tokenizer.from_file(hf_hub_download(run.tokenizer, "tokenizer.json")).encode(text).ids
    assert [sample.tokens.tolist() for sample in stream.samples(range(stream.size))] == [ids[:513], ids[512:]]


@pytest.mark.full
def test_compiled_it_resumes_and_has_the_same_losses(example, resumed):
    example.interrupt("compiled", 4, "train.compile=true")
    compiled = example.finish("compiled", "train.compile=true")
    assert "compiled" in example.text
    losses = [[line["loss"] for line in out.metrics()] for out in (compiled, resumed)]
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
