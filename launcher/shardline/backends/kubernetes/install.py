"""`submit --on kubernetes`: installs the chart for each run, and sees that its pods exist."""

import json
import sys
import time
from typing import Any

from shardline.backends.kubernetes.chart import chart_folder, site_values, values_text
from shardline.backends.kubernetes.parcel import load_for_pods, pack
from shardline.backends.kubernetes.release import Release, exit_of, index_of, release_name
from shardline.backends.kubernetes.state import refusal, status_in
from shardline.backends.submission import Submission
from shardline.backends.sweep import runs_of
from shardline.errors import Exit, UserError
from shardline.run.status_text import state

POLL = 0.5
PATIENCE = 20.0


def submit(submission: Submission) -> int:
    site = site_values(submission.site)
    namespace = site.pop("namespace", None)
    namespace = submission.namespace or namespace
    if not namespace and not submission.dry_run:
        namespace = Release("", None).call("helm", "env", "HELM_NAMESPACE").strip()
    doctor = submission.command == "doctor"
    plans = {
        Release(release_name(f"{run.name}-doctor" if doctor else run.name), namespace): site
        | pack(run)
        | {"command": submission.command}
        for run in runs_of(submission, load_for_pods)
    }
    if submission.dry_run:
        for release, values in plans.items():
            print(_helm(release, values, "template"), end="")
        return 0
    for release in plans:
        _check_free(release)
    for release, values in plans.items():
        if doctor:
            return _examine(release, values)
        print(_install(release, values))
    return 0


def _helm(release: Release, values: dict[str, Any], *verb: str) -> str:
    return release.call(
        "helm", *verb, release.name, str(chart_folder()), "--values=-", text=values_text(values)
    )


def _check_free(release: Release) -> None:
    found = release.attempt("helm", "get", "metadata", release.name, "--output=json")
    if not found.returncode and (chart := json.loads(found.stdout)["chart"]) != "shardline":
        raise UserError(f"The release {release} is one of the chart {chart}. Give the run another `name`.")
    snapshot = release.find()
    if snapshot and snapshot.running and not (snapshot.stop_asked or snapshot.condition("FailureTarget")):
        raise UserError(
            f"{release} is running. Give this run another `name`, or first run: "
            f"shardline stop {release.address}"
        )


def _install(release: Release, values: dict[str, Any]) -> str:
    """Returns what to tell the user."""
    if values["command"] == "train" and "publishStatus" not in values:
        asked = release.attempt("kubectl", "auth", "can-i", "create", "roles.rbac.authorization.k8s.io")
        if asked.stdout.startswith("no"):
            values = values | {"publishStatus": False}
            _warn("You may not create Roles here, so `status` will have figures only once the run has ended.")
    values = values | {"env": values.get("env", {}) | {"SHARDLINE_SUBMITTED": str(time.time())}}
    notes = json.loads(_helm(release, values, "upgrade", "--install", "--output=json"))["info"]["notes"]
    _await_pods(release)
    return f"Submitted {release}.\n{notes.strip()}"


def _await_pods(release: Release) -> None:
    """Helm reports success even if the API server turns down every pod."""
    deadline = time.monotonic() + PATIENCE
    while not (snapshot := release.look()).pods and not snapshot.suspended:
        reason = refusal(release, snapshot)
        if reason and "exceeded quota" not in reason:
            raise UserError(
                f"Kubernetes refuses the pods of {release}: {reason}\nCorrect that, and submit again."
            )
        if reason or time.monotonic() > deadline:
            _warn(f"{release} has no pods yet. {reason}")
            return
        time.sleep(POLL)


def _examine(release: Release, values: dict[str, Any]) -> int:
    """Runs `doctor` as a Job, prints each pod's findings, and leaves nothing behind."""
    try:
        _install(release, values)
        said = ""
        while not (snapshot := release.look()).over:
            if (now := state(status_in(release, snapshot))) != said:
                print(f"{release.name} is {(said := now)}", file=sys.stderr, flush=True)
            time.sleep(2 * POLL)
        for pod in sorted(snapshot.pods, key=index_of):
            found = release.attempt("kubectl", "logs", pod["metadata"]["name"], "--container=shardline")
            print(found.stdout + found.stderr, end="")
        codes = [(exit_of(pod) or {}).get("exitCode", Exit.CRASHED) for pod in snapshot.pods]
        return 0 if snapshot.condition("Complete") else max(Exit.CRASHED, *codes, 0)
    finally:
        release.attempt("helm", "uninstall", release.name)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
