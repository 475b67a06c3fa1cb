"""Real training under the real Job controller, with a stand-in for the kubelet."""

import json
import shutil
import subprocess

import pytest
import yaml

from support.kube_cluster import CHART
from support.runs import PATIENCE, SHARDLINE, Output, shardline, train, write_run

pytestmark = pytest.mark.slow

VALUES = {
    "image": "shardline:test",
    "data": {"claim": "corpus"},
    "gpu": {"default": "none"},
    "env": {"OMP_NUM_THREADS": 1},
    "metrics": {"address": "127.0.0.1"},
    "retries": 0,
}


class Laptop:
    """The user's files, whose data is on the claim `corpus` alone."""

    def __init__(self, kubelet, folder):
        self.kubelet, self.namespace, self.folder = kubelet, kubelet.namespace, folder
        spec = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.namespace.api("persistentvolumeclaims", {"metadata": {"name": "corpus"}, "spec": spec})
        self.out = Output(kubelet.claim("tiny-runs") / "out")

    def write(self, values=None, pause=0.15, **sections):
        self.run_file = write_run(self.folder, **{"model": {"args": {"pause": pause}}} | sections)
        shutil.move(self.folder / "train.bin", self.kubelet.claim("corpus") / "train.bin")
        (self.folder / "values.yaml").write_text(yaml.safe_dump(VALUES | (values or {})))
        (self.folder / "site.yaml").write_text(yaml.safe_dump({"kubernetes": VALUES | (values or {})}))

    def submit(self, *overrides, code=0, verb="submit"):
        return self.namespace.shardline(
            verb, self.run_file, *overrides, "--site", self.folder / "site.yaml", code=code
        )

    def helm(self, verb, *options):
        files = ("--set-file", "run=run.yaml", "--set-file", r"files.model\.py=model.py")
        self.namespace.run(
            "helm", verb, "tiny", CHART, "-f", "values.yaml", *files, *options, cwd=self.folder
        )

    def until_step(self, step):
        self.kubelet.until(lambda: self.out.step() >= step, f"step {step}")

    def until_more_steps(self, attempt):
        """Until attempt number `attempt` or a later one has taken a step of its own."""
        restores = self.kubelet.until(
            lambda: [e for e in self.out.events("restore") if e["attempt"] >= attempt], "a resume"
        )
        self.until_step(restores[0]["step"] + 1)

    def ends(self, kind):
        ending = self.kubelet.until(self.namespace.ending, "the Job's end")
        assert ending["type"] == kind, f"{ending}\n{self.kubelet.transcript()}"
        return ending

    def reference(self):
        run_file = write_run(self.folder.with_name("reference"), resources={"per_node": 2})
        train(run_file)
        return Output(run_file.with_name("out"))

    def assert_no_step_was_lost(self):
        stops = [event["facts"]["step"] for event in self.out.events("end") if event["facts"].get("step")]
        assert [event["step"] for event in self.out.events("restore")] == stops[:-1]


@pytest.fixture
def laptop(kubelet, tmp_path):
    return Laptop(kubelet, tmp_path / "laptop")


def test_two_pods_survive_the_loss_of_each_and_end_bit_identical(laptop, kubelet, namespace):
    laptop.write(resources={"nodes": 2})
    laptop.submit()
    with (laptop.folder / "followed").open("w") as followed:
        follow = [*SHARDLINE, "logs", "-f", "--on", "kubernetes", "--namespace", namespace.name, "tiny"]
        follower = subprocess.Popen(follow, env=namespace.cluster.environment, stdout=followed)
    try:
        laptop.until_step(3)
        first, second = kubelet.newest(0), kubelet.newest(1)
        namespace.api(f"pods/{second.name}", method="DELETE")
        laptop.until_more_steps(attempt=2)
        assert (first.code, second.code) == (None, 75)
        third = kubelet.newest(1)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first.name}}
        namespace.api(f"pods/{first.name}/eviction", eviction)
        # With `retries: 0`, one counted failure would have failed the Job.
        laptop.ends("Complete")
        assert follower.wait(PATIENCE) == 0
    finally:
        follower.kill()

    assert (first.code, third.code, len(kubelet.pods)) == (75, 0, 4)
    laptop.out.assert_identical_to(laptop.reference())
    laptop.assert_no_step_was_lost()
    assert (laptop.folder / "followed").read_text() == first.text + kubelet.newest(0).text
    status = namespace.status("tiny")
    assert (status["state"], status["step"], status["total_steps"]) == ("finished", 40, 40)
    assert [attempt["reason"] for attempt in status["attempts"]] == ["signal", "signal", "finished"]
    assert 0 < status["goodput"] < 1 and status["attempts"][0]["queue_seconds"] > 0


@pytest.mark.full
def test_plain_helm_upgrades_to_more_nodes_and_stop_and_submit_carry_the_run_on(laptop, kubelet, namespace):
    laptop.write(train={"steps": 100_000}, checkpoint={"every": 100_000})
    laptop.helm("install")
    laptop.until_step(2)
    assert "tiny in the namespace" in laptop.submit(code=78)

    laptop.helm("upgrade", "--set", "nodes=2")
    laptop.until_more_steps(attempt=2)
    status = kubelet.until(lambda: (now := namespace.status("tiny"))["attempts"][1:] and now, "a report")
    assert status["state"] == "running"
    assert [attempt["ranks"] for attempt in status["attempts"]] == [1, 2]

    said, step = namespace.shardline("stop", "tiny"), laptop.out.step()
    assert f"has stopped. Its newest checkpoint is of step {step}." in said
    kubelet.until(lambda: not namespace.list("pods"), "the pods to go")
    status = namespace.status("tiny")
    assert (status["state"], status["step"]) == ("stopped", step)
    assert f"Stopped with step {step} saved" in namespace.shardline("logs", "tiny")

    namespace.run("helm", "uninstall", "tiny")
    laptop.submit(f"train.steps={step + 2}")
    laptop.ends("Complete")
    laptop.assert_no_step_was_lost()
    assert [line["step"] for line in laptop.out.metrics()] == list(range(1, step + 3))


def test_exit_78_fails_the_job_at_once_and_status_says_why(laptop, kubelet, namespace):
    laptop.write({"retries": 6, "publishStatus": False}, data={"train": "trian.bin"})
    laptop.submit()
    assert laptop.ends("Failed")["reason"] == "PodFailurePolicy"
    assert [pod.code for pod in kubelet.pods.values()] == [78]
    status = namespace.status("tiny")
    assert status["state"] == "failed"
    reason = status["scheduler"]["reason"]
    assert reason.startswith("pod 0 exited with 78: data.train: ")
    assert f"{kubelet.claim('corpus')}/trian.bin" in reason
    assert "trian.bin" in namespace.shardline("logs", "tiny")


@pytest.mark.full
@pytest.mark.parametrize("index", [0, 1])
def test_a_killed_pod_costs_a_retry_and_the_run_still_ends_bit_identical(laptop, kubelet, namespace, index):
    laptop.write({"retries": 1}, resources={"nodes": 2})
    laptop.submit()
    laptop.until_step(7)
    kubelet.newest(index).process.kill()
    laptop.ends("Complete")
    assert sorted(pod.code for pod in kubelet.pods.values()) == [0, 0, 137]
    assert namespace.job()["status"]["failed"] == 1
    laptop.out.assert_identical_to(laptop.reference())


@pytest.mark.full
def test_a_stop_through_the_run_folder_holds_until_a_rollback_or_submit(laptop, kubelet, namespace):
    laptop.write({"publishStatus": False}, train={"steps": 100_000})
    laptop.helm("install")
    laptop.until_step(2)
    assert shardline("stop", laptop.out.path).returncode == 0
    laptop.ends("Failed")
    status = namespace.status("tiny")
    assert (status["state"], status["step"], len(kubelet.pods)) == ("stopped", laptop.out.step(), 1)

    laptop.helm("upgrade", "--set", "nodes=2")
    laptop.until_more_steps(attempt=2)
    namespace.run("helm", "rollback", "tiny", "1")
    laptop.until_more_steps(attempt=3)
    assert [event["ranks"] for event in laptop.out.events("attempt")] == [1, 2, 1]
    assert [pod.code for pod in kubelet.pods.values()] == [76, 75, 75, None]


@pytest.mark.full
def test_a_local_config_and_secrets_reach_the_pod(laptop, kubelet, namespace):
    namespace.api("secrets", {"metadata": {"name": "hub"}, "stringData": {"HF_HUB_OFFLINE": "1"}})
    model = {"factory": None, "args": None, "config": "shapes/small.json"}
    laptop.write({"secrets": ["hub"]}, model=model, train={"steps": 2})
    shape = {"model_type": "gpt2", "n_embd": 24, "n_layer": 1, "n_head": 2, "vocab_size": 64}
    (laptop.folder / "shapes").mkdir()
    (laptop.folder / "shapes/small.json").write_text(json.dumps(shape))
    laptop.submit()
    laptop.ends("Complete")
    assert shape.items() <= json.loads((laptop.out.path / "final/config.json").read_text()).items()
    assert "Finished at step 2" in namespace.shardline("logs", "tiny")


@pytest.mark.full
def test_doctor_examines_every_node_and_leaves_nothing_behind(laptop, kubelet, namespace):
    laptop.write({"runs": {"claim": "corpus"}}, resources={"nodes": 2})
    said = laptop.submit(verb="doctor")
    assert [pod.code for pod in kubelet.pods.values()] == [0, 0]
    assert "all-reduce" in said and all(pod.text in said for pod in kubelet.pods.values())
    assert namespace.run("helm", "list", "--short") == ""
    assert not (kubelet.claim("corpus") / "out/attempts").exists()
