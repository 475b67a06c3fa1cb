"""A real Slurm cluster for each scenario, and the means to run scenarios side by side."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from support.runs import PATIENCE, Output, shardline

SCRIPT = Path(__file__).parents[2] / "slurm" / "lab.sh"
# The tiny model stops sleeping in allocations that begin once the file `hurry` exists.
HURRY = "[[ ! -e hurry ]] || export TINY_HURRY=1"


class Lab:
    """Its commands run in `work`."""

    def __init__(self, folder):
        self.folder, self.work = folder, folder / "work"
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}
        self.work.mkdir()

    def control(self, verb, *arguments):
        self.run(SCRIPT, verb, self.folder, *arguments)

    def run(self, *command):
        done = subprocess.run(
            [*map(str, command)], env=self.env, cwd=self.work, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def shardline(self, *arguments, code=0):
        done = shardline(*arguments, env=self.env, cwd=self.work, timeout=PATIENCE)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr if code else done.stdout

    def site(self, **settings):
        path = self.work / f"site-{time.monotonic_ns()}.yaml"
        path.write_text(yaml.safe_dump({"slurm": {"setup": [HURRY], "cpus_per_rank": 1} | settings}))
        return path

    def submit(self, run_file, *arguments, code=0, **site):
        return self.shardline(
            "submit", run_file, "--on", "slurm", "--site", self.site(**site), *arguments, code=code
        )

    def queue(self, run_file, *arguments, **site):
        """Submits, and returns the job's id."""
        return re.search(r"Submitted job (\S+):", self.submit(run_file, *arguments, **site))[1]

    def queue_script(self, run_file, *arguments, **site):
        """The same through --dry-run and plain sbatch."""
        script = self.work / f"job-{time.monotonic_ns()}.sh"
        script.write_text(self.submit(run_file, "--dry-run", *arguments, **site))
        return self.run("sbatch", "--parsable", script)

    def field(self, job, name):
        return self.run("squeue", "-h", "-r", "--states=all", f"--jobs={job}", f"--Format={name}:")

    def exit_code(self, job):
        return int(re.search(r" ExitCode=(\d+)", self.run("scontrol", "-o", "show", "job", job))[1])

    def active(self):
        return self.run("squeue", "-h", "-r", "--format=%i").split()

    def status(self, folder):
        return json.loads(self.shardline("status", folder, "--json"))

    def hurry(self):
        (self.work / "hurry").touch()

    def preempt(self):
        """A job in the higher partition wants all the nodes for a moment."""
        nodes = self.run("sinfo", "-h", "-p", "high", "--format=%n", "--Node").count("\n") + 1
        self.run("sbatch", "-p", "high", f"--nodes={nodes}", "--exclusive", "-o", os.devnull, "--wrap=true")

    def until(self, condition, what, while_queued=True):
        deadline = time.monotonic() + 2 * PATIENCE
        while True:
            over = while_queued and not self.active()
            if result := condition():
                return result
            assert not over and time.monotonic() < deadline, f"no sign of {what}\n{self.account()}"
            time.sleep(1)

    def until_empty(self):
        self.until(lambda: not self.active(), "an empty queue", while_queued=False)

    def until_training(self, out: Output, attempt, steps=2):
        """Waits until that attempt, or a later one, has taken some steps of its own."""

        def taken():
            beats = sorted(out.path.glob("attempts/*/node-0.json"))
            if not beats or int(beats[-1].parent.name) < attempt:
                return False
            facts = json.loads(beats[-1].read_text())["facts"]
            return "first_step" in facts and facts.get("step", 0) >= facts["first_step"] + steps

        self.until(taken, f"steps in attempt {attempt}")

    def account(self):
        logs = "".join(
            f"--- {log}\n{log.read_text()[-3000:]}"
            for log in sorted(self.work.rglob("slurm-*.out"))
            if log.exists()
        )
        return f"{self.run('squeue', '--states=all')}\n{logs}"


@contextmanager
def lab(nodes):
    # munge wants a short path that everyone can traverse, which pytest's own folders are not.
    cluster = Lab(Path(tempfile.mkdtemp(prefix="lab.", dir="/tmp")))
    try:
        cluster.control("up", nodes)
        try:
            yield cluster
        except AssertionError as error:
            error.add_note(cluster.account())
            raise
    finally:
        cluster.control("down")
        shutil.rmtree(cluster.folder, ignore_errors=True)


def scenario(nodes=2):
    """Makes a test of a function that takes a Lab. It needs the fixture `side_by_side`."""

    def play(body):
        with lab(nodes) as cluster:
            body(cluster)

    def decorate(body):
        def test(side_by_side, request):
            side_by_side(request.node)

        test.play = lambda: play(body)
        return pytest.mark.slow(pytest.mark.timeout(3600)(test))

    return decorate


@pytest.fixture(scope="module")
def side_by_side(request):
    """Scenarios mostly wait for Slurm, so the module's selected ones all start with the first."""
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch"))):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    with ThreadPoolExecutor(4) as pool:
        started = {
            item: pool.submit(item.function.play)
            for item in request.session.items
            if item.path == request.path and hasattr(item.function, "play")
        }
        yield lambda item: started[item].result()
        pool.shutdown(cancel_futures=True)
