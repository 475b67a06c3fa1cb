"""`logs` and `stop` for a run on Kubernetes."""

import json
import subprocess
import sys
import time

from shardline.backends.kubernetes.release import STOPPED, Object, Release, Snapshot, index_of, release_name
from shardline.backends.kubernetes.state import newest_report, status_in
from shardline.errors import Exit, UserError
from shardline.run.status_text import state

POLL = 1.0
STATUS_LAG = 15.0


def logs(name: str, namespace: str | None, follow: bool) -> int:
    """Prints pod 0's output. With `follow`, that of each pod that replaces it too, until the run ends."""
    release, said = Release(release_name(name), namespace), ""
    shown_until: dict[str, float] = {}
    while True:
        snapshot = release.look()
        unread = [pod["metadata"]["name"] for pod in snapshot.pods if _has_more(pod, shown_until)]
        for pod in unread:
            printed = _print_pod(release, pod, follow, shown_until.get(pod))
            shown_until[pod] = time.time()
        if unread and not follow:
            return 0 if printed else Exit.CRASHED
        if snapshot.over or not follow:
            if not shown_until:
                _print_published(release, snapshot)
            return 0
        if not unread:
            if not snapshot.running and (now := state(status_in(release, snapshot))) != said:
                print(f"{release.name} is {(said := now)}", file=sys.stderr, flush=True)
            time.sleep(POLL)


def _has_more(pod: Object, shown_until: dict[str, float]) -> bool:
    phase, until = pod["status"]["phase"], shown_until.get(pod["metadata"]["name"])
    if index_of(pod) or phase == "Pending":
        return False
    # A stream can be cut while the pod runs on. At a pod's real end, its phase lags only a little.
    return until is None or (phase == "Running" and time.time() - until > STATUS_LAG)


def _print_pod(release: Release, pod: str, follow: bool, since: float | None) -> bool:
    """A pod whose node is gone has no log any more, which kubectl then says."""
    options = ["--container=shardline", f"--follow={follow}".lower()]
    if since:
        options.append(f"--since={round(time.time() - since)}s")
    return not subprocess.run(release.command("kubectl", "logs", pod, *options)).returncode


def _print_published(release: Release, snapshot: Snapshot) -> None:
    report = newest_report(snapshot)
    kept = " The end of its log follows." if report and report.log else ""
    print(
        f"{release.name} has no pod to read: it is {state(status_in(release, snapshot))}.{kept}",
        file=sys.stderr,
    )
    print(report.log if report else "", end="")


def stop(name: str, namespace: str | None, wait: bool = True) -> None:
    """Suspends the Job, which sends its pods SIGTERM and makes no new ones."""
    release = Release(release_name(name), namespace)
    snapshot = release.look()
    if snapshot.over:
        print(f"Nothing to stop: {release} is {status_in(release, snapshot)['state']}.")
        return
    if snapshot.queued:
        # Kueue would resume a Job that is merely suspended.
        selector = f"--selector=kueue.x-k8s.io/job-uid={snapshot.job['metadata']['uid']}"
        for workload in release.get("workloads.kueue.x-k8s.io", selector):
            _patch(
                release,
                f"workloads.kueue.x-k8s.io/{workload['metadata']['name']}",
                {"spec": {"active": False}},
            )
    _patch(
        release,
        f"job/{snapshot.name}",
        {"metadata": {"annotations": {STOPPED: "true"}}, "spec": {"suspend": True}},
    )
    print(f"Asked {release} to save and stop.", flush=True)
    if not wait:
        return
    deadline = (
        time.monotonic() + snapshot.job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] + 30
    )
    while not (snapshot := release.look()).over:
        if time.monotonic() > deadline:
            raise UserError(
                f"The pods of {release} have not ended. Their nodes may be down: see `kubectl get nodes`."
            )
        time.sleep(POLL)
    found = status_in(release, snapshot)
    saved = (
        f" Its newest checkpoint is of step {found['checkpoint']['step']}." if found.get("checkpoint") else ""
    )
    if found["state"] == "failed":
        sys.exit(f"{release} is {state(found)}.{saved}")
    print(f"{release} has {found['state']}.{saved}")


def _patch(release: Release, target: str, change: object) -> None:
    release.call("kubectl", "patch", target, "--type=merge", f"--patch={json.dumps(change)}")
