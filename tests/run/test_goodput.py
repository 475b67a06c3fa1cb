import json
import shutil
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from shardline.run.status import status_of
from support.histories import COMPILE, PAUSE, RESTORE, STARTUP, Past


def seconds(past):
    return status_of(past.folder)["seconds"]


def test_an_undisturbed_run_loses_nothing(tmp_path):
    past = Past(tmp_path)
    past.attempt(0, 100, "finished", saves=[50, 100], idle=0.5)
    status = status_of(past.folder)
    expected = {"startup": STARTUP + COMPILE, "restore": RESTORE, "checkpoint": 2 * PAUSE}
    assert status["seconds"] == approx(expected | {"steps": 99.5, "evaluation": 0, "lost": 0})
    assert status["goodput"] == approx(99.5 / 133.5)


def test_steps_after_the_last_checkpoint_are_lost_at_a_kill_and_stay_so(tmp_path):
    past = Past(tmp_path)
    past.attempt(0, 37, None, saves=[30])
    assert (seconds(past)["steps"], seconds(past)["lost"]) == approx((29, 7))
    past.now += 5000
    past.attempt(30, 100, "finished", saves=[100])
    assert (seconds(past)["steps"], seconds(past)["lost"]) == approx((29 + 69, 7))
    assert status_of(past.folder)["queue_seconds"] == 0


def test_falling_back_loses_steps_of_several_attempts_that_had_saved_them(tmp_path):
    past = Past(tmp_path)
    past.attempt(0, 30, "signal", saves=[10, 30])
    past.attempt(30, 50, "signal", saves=[50])
    assert seconds(past)["lost"] == 0
    past.attempt(10, 100, "finished", saves=[100])
    assert [a["seconds"]["lost"] for a in status_of(past.folder)["attempts"]] == approx([20, 19, 0])


@pytest.mark.parametrize("reason", ["hung", "signal", None])
def test_time_in_a_step_that_never_ended_is_lost(tmp_path, reason):
    past = Past(tmp_path)
    past.attempt(0, 30, reason, saves=[30], idle=600)
    assert (seconds(past)["steps"], seconds(past)["lost"]) == approx((29, 600))


def test_a_live_attempt_keeps_the_steps_that_it_has_not_saved_yet(tmp_path):
    past = Past(tmp_path, ago=STARTUP + RESTORE + COMPILE + 39 + 0.9)
    past.attempt(0, 40, None, idle=0.9, step_seconds=1.0)
    assert seconds(past)["steps"] == approx(39.9)


def test_a_live_attempt_that_hangs_is_losing_time(tmp_path):
    past = Past(tmp_path, ago=STARTUP + RESTORE + COMPILE + 39 + 300)
    past.attempt(0, 40, None, idle=300, step_seconds=1.0)
    assert (seconds(past)["steps"], seconds(past)["lost"]) == approx((39, 300))


def test_a_fenced_attempt_that_lives_on_is_not_counted_twice(tmp_path):
    past = Past(tmp_path)
    began = past.now
    past.attempt(0, 30, None, saves=[20], idle=500)
    past.now -= 490
    past.attempt(20, 100, "finished", saves=[100])
    assert status_of(past.folder)["wall_seconds"] == approx(past.now - began)
    assert seconds(past)["steps"] == approx(19 + 79)


def test_queue_time_counts_submissions_and_requeues_but_not_pauses_of_the_user(tmp_path):
    past = Past(tmp_path)
    past.submit("docker:1", wait=300)
    past.attempt(0, 10, "crashed", saves=[10], job="docker:1")
    past.attempt(10, 20, "signal", saves=[20], job="docker:1")
    past.now += 70
    past.attempt(20, 30, "stop_request", saves=[30], job="docker:1")
    past.now += 9000
    past.submit("docker:cancelled", wait=1000)
    past.submit("docker:2", wait=40)
    past.attempt(30, 100, "finished", saves=[100], job="docker:2")
    status = status_of(past.folder)
    assert [a["queue_seconds"] for a in status["attempts"]] == approx([300, 0, 70, 40])
    assert status["queue_seconds"] == approx(410)


def test_a_run_restored_from_its_mirror_keeps_its_account_though_attempts_count_from_1_again(tmp_path):
    past = Past(tmp_path)
    past.attempt(0, 25, "crashed", saves=[20])
    past.attempt(20, 45, None, saves=[40])
    shutil.rmtree(past.folder.attempts)
    assert [(a["reason"], a["last_step"]) for a in status_of(past.folder)["attempts"]] == [
        ("crashed", 25),
        ("unknown", 40),
    ]
    past.number, past.now = 0, past.now + 1000
    past.attempt(40, 100, "finished", saves=[100])
    status = status_of(past.folder)
    assert [(a["number"], a["reason"]) for a in status["attempts"]] == [
        (1, "crashed"),
        (2, "unknown"),
        (1, "finished"),
    ]
    assert (status["seconds"]["steps"], status["seconds"]["lost"]) == approx((19 + 19 + 59, 5))


def test_the_parts_add_up_even_when_the_clock_was_set_back(tmp_path):
    past = Past(tmp_path)
    attempt = past.attempt(0, 100, "finished", saves=[100])
    holder = json.loads((attempt.path / "holder.json").read_text())
    (attempt.path / "holder.json").write_text(json.dumps(holder | {"started": past.now - 50}))
    status = status_of(past.folder)
    assert min(status["seconds"].values()) >= 0 and 0 <= status["goodput"] <= 1
    assert sum(status["seconds"].values()) == approx(status["wall_seconds"])


@given(st.data())
def test_any_history_keeps_exactly_the_steps_behind_its_end(data):
    """Each step's time is followed by name here, where the product only compares running sums."""
    with tempfile.TemporaryDirectory() as folder:
        past = Past(folder, step_seconds=lambda step: 1 + step % 7)
        lineage, saved, wall = {}, [0], 0.0
        for _ in range(data.draw(st.integers(1, 5))):
            first = data.draw(st.sampled_from(saved))
            last = first + data.draw(st.integers(1, 12))
            reason = data.draw(st.sampled_from([None, "crashed", "diverged", "signal"]))
            saves = data.draw(st.sets(st.integers(first + 1, last))) | (
                {last} if reason == "signal" else set()
            )
            saved = [step for step in saved if step <= first] + sorted(saves)
            lineage = {step: took for step, took in lineage.items() if step <= first}
            lineage |= {step: past.step_seconds(step) for step in range(first + 2, saved[-1] + 1)}
            began = past.now
            past.attempt(first, last, reason, saves)
            wall += past.now - began
            past.now += data.draw(st.sampled_from([0, 100]))
        split = seconds(past)
        assert split["steps"] == approx(sum(lineage.values()), abs=1e-4)
        assert sum(split.values()) == approx(wall, abs=1e-4) and min(split.values()) >= 0
