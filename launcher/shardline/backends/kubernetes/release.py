"""One Helm release: its name, and its objects as helm and kubectl find them."""

import hashlib
import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from shardline.errors import UserError

Object = dict[str, Any]

MAX_NAME = 53
INDEX = "batch.kubernetes.io/job-completion-index"
QUEUE = "kueue.x-k8s.io/queue-name"
STOPPED = "shardline/stopped"
"""On a Job that `stop` suspended, as opposed to one that waits in a queue."""


def release_name(run_name: str) -> str:
    """The run's own name if Helm takes it. Otherwise a hash keeps `a_b` and `A b` apart."""
    plain = re.sub(r"[^a-z0-9]+", "-", run_name.lower()).strip("-")
    if re.fullmatch(r"[a-z0-9]+((-+|\.)[a-z0-9]+)*", run_name) and len(run_name) <= MAX_NAME:
        return run_name
    digest = hashlib.sha256(run_name.encode(errors="replace")).hexdigest()[:6]
    return f"{plain[: MAX_NAME - 7].rstrip('-') or 'run'}-{digest}"


def index_of(pod: Object) -> int:
    return int(pod["metadata"]["annotations"][INDEX])


def exit_of(pod: Object) -> Object | None:
    """How the pod's container ended: its exitCode, reason and message."""
    ours = [found for found in pod["status"].get("containerStatuses", []) if found["name"] == "shardline"]
    return ours[0]["state"].get("terminated") if ours else None


@dataclass(frozen=True)
class Snapshot:
    job: Object
    pods: list[Object]
    """The Job's, oldest first. Those that failed stay until the Job is replaced."""
    published: str | None

    @property
    def name(self) -> str:
        return self.job["metadata"]["name"]

    @property
    def running(self) -> list[Object]:
        return [pod for pod in self.pods if pod["status"]["phase"] == "Running"]

    @property
    def queued(self) -> bool:
        return QUEUE in self.job["metadata"]["labels"]

    @property
    def suspended(self) -> bool:
        return bool(self.job["spec"].get("suspend"))

    @property
    def stop_asked(self) -> bool:
        asked = STOPPED in self.job["metadata"].get("annotations", {})
        return self.suspended and (asked or not self.queued)

    def condition(self, *kinds: str) -> Object | None:
        conditions = self.job["status"].get("conditions", [])
        return next((c for c in conditions if c["type"] in kinds and c["status"] == "True"), None)

    @property
    def over(self) -> bool:
        """No pod runs, and none will without the user."""
        return bool(self.condition("Complete", "Failed")) or (self.stop_asked and not self.running)


@dataclass(frozen=True)
class Release:
    name: str
    namespace: str | None

    def __str__(self) -> str:
        return self.name + (f" in the namespace {self.namespace}" if self.namespace else "")

    @property
    def address(self) -> str:
        """How `status`, `logs` and `stop` name it."""
        return (
            "--on kubernetes" + (f" --namespace {self.namespace}" if self.namespace else "") + f" {self.name}"
        )

    def command(self, program: str, *arguments: str) -> list[str]:
        if not shutil.which(program):
            raise UserError(f"--on kubernetes needs {program} on PATH. Install it.")
        return [program, *([f"--namespace={self.namespace}"] if self.namespace else []), *arguments]

    def attempt(self, program: str, *arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
        command = self.command(program, *arguments)
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")

    def call(self, program: str, *arguments: str, text: str = "") -> str:
        result = self.attempt(program, *arguments, text=text)
        if result.returncode:
            # Drop the client's own log lines, and the place in our templates, which say nothing to the user.
            noise = r"^[EWI]\d{4} .*\n|^Error: |execution error at \(.*?\): |^Use --debug .*"
            raise UserError(f"{program}: {re.sub(noise, '', result.stderr, flags=re.M).strip()}")
        return result.stdout

    def get(self, kinds: str, *selectors: str) -> list[Object]:
        return json.loads(self.call("kubectl", "get", kinds, *selectors, "--output=json"))["items"]

    def find(self) -> Snapshot | None:
        ours = f"--selector=app.kubernetes.io/name=shardline,app.kubernetes.io/instance={self.name}"
        found = sorted(
            self.get("jobs,pods,configmaps", ours), key=lambda o: o["metadata"]["creationTimestamp"]
        )
        jobs = [o for o in found if o["kind"] == "Job" and "deletionTimestamp" not in o["metadata"]]
        if not jobs:
            return None
        uid = jobs[-1]["metadata"]["uid"]
        pods = [
            o
            for o in found
            if o["kind"] == "Pod" and o["metadata"]["labels"].get("batch.kubernetes.io/controller-uid") == uid
        ]
        reports = [o["data"]["report"] for o in found if "report" in o.get("data", {})]
        return Snapshot(jobs[-1], pods, reports[0] if reports else None)

    def look(self) -> Snapshot:
        if snapshot := self.find():
            return snapshot
        jobs = self.get("jobs", "--selector=app.kubernetes.io/name=shardline")
        names = sorted({job["metadata"]["labels"]["app.kubernetes.io/instance"] for job in jobs})
        others = f"The runs there are {', '.join(names[:20])}." if names else "Check --namespace."
        raise UserError(f"Kubernetes has no run {self}. {others}")
