"""What a resume may change, through the real command."""

import shutil
from pathlib import Path

import pytest

from support.runs import Job, Output, shardline, tokens, train, write_run

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    sections = {"model": {"args": {"dropout": 0}}, "data": {"validation": 0.1}, "eval": {"every": 10}}
    train(write_run(folder, schedule={"warmup": "25%"}, checkpoint={"milestones": 10, "keep": 1}, **sections))
    return folder


@pytest.fixture
def moved(finished, tmp_path):
    """The run with its data in another place, as it was at step 20."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    for later in ("final", "checkpoints/step-00000030", "checkpoints/step-00000040"):
        shutil.rmtree(tmp_path / "out" / later)
    return tmp_path / "run.yaml"


def test_another_world_stage_and_micro_batch_see_the_same_samples(finished, moved):
    assert "Resumed from step 20 " in train(
        moved, "resources.per_node=3", "train.zero=3", "train.micro_batch=1"
    )
    out = Output(moved.parent / "out")
    for line, wanted in zip(out.curve(), Output(finished / "out").curve(), strict=True):
        assert line == pytest.approx(wanted, abs=1e-4)
    assert not out.events("change")


def test_allowed_changes_are_recorded_and_warmup_stays_as_first_fixed(moved):
    text = train(moved, "train.steps=100", "optimizer.lr=0.02", "eval.samples=5")
    out = Output(moved.parent / "out")
    (event,) = out.events("change")
    assert event["changes"]["train.steps"] == [40, 100] and event["changes"]["optimizer.lr"] == [0.01, 0.02]
    assert "validation set" in event["changes"]
    assert "the learning rate of the next step: 0.007034 -> 0.01927" in text
    assert [line["step"] for line in out.metrics()] == list(range(1, 101))
    assert "steps: 100" in (out.path / "run.yaml").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed: 42 -> 1"),
        ("train.batch=8", "train.batch: 7 -> 8"),
        ("data.seq_len=9", "data.seq_len: 8 -> 9"),
        ("data.train=other.bin", "cannot change"),
        ("train.steps=15", "already at step 20"),
        ("model.args.width=32", "[64, 16] -> [64, 32]"),
    ],
)
def test_other_changes_are_refused_with_a_diff_and_nothing_is_lost(moved, override, message):
    tokens(150 * 8 + 1, seed=1).tofile(moved.parent / "other.bin")
    out = Output(moved.parent / "out")
    before = out.curve(), out.saved(), (out.path / "run.yaml").read_text()
    text = train(moved, override, code=78)
    assert message in text or (override.startswith("model") and "args.width: (none) -> 32" in text)
    assert (out.curve(), out.saved(), (out.path / "run.yaml").read_text()) == before


def test_fp16_resumes_bit_identically_with_its_loss_scale(tmp_path):
    model, every = {"args": {"pause": 0.03}}, {"every": "0.3s"}
    run = write_run(
        tmp_path,
        model=model,
        optimizer={"lr": 0.5},
        train={"precision": "fp16", "steps": 90},
        checkpoint=every,
    )
    out = Output(tmp_path / "out")
    with Job(run) as job:
        job.until(lambda: out.events("skip") and max(out.saved(), default=0) > out.events("skip")[0]["step"])
    train(run)
    train(run, "run_dir=calm")
    assert out.events("restore") and out.metrics()[-1]["loss_scale"] < 2**16
    out.assert_identical_to(Output(tmp_path / "calm"))


def test_a_format_1_run_folder_opens_and_goes_on(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    out = Output(tmp_path / "out")
    assert shardline("verify", out.path).returncode == 0
    assert '"step": 10' in shardline("status", "--json", out.path).stdout
    assert "Resumed from step 10 " in train(tmp_path / "run.yaml", "train.steps=14")
    for line, wanted in zip(out.curve(), Output(tmp_path / "expected").curve(), strict=True):
        assert line == pytest.approx(wanted, abs=1e-4)
