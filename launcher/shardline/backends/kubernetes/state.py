"""A run's status: the state from its Job, and the figures that pod 0 last reported."""

from typing import Any

from shardline.backends.kubernetes.release import Release, Snapshot, exit_of, index_of, release_name
from shardline.backends.kubernetes.report import Report
from shardline.run.status import FORMAT

STAY_STOPPED = 76
"""A pod's exit code after `shardline stop RUN_DIR`. On 75 the Job would replace it for ever."""


def status(name: str, namespace: str | None) -> dict[str, Any]:
    release = Release(release_name(name), namespace)
    return status_in(release, release.look())


def status_in(release: Release, snapshot: Snapshot) -> dict[str, Any]:
    report = newest_report(snapshot)
    unknown = {"format": FORMAT, "name": release.name, "step": 0, "total_steps": None, "goodput": 0.0}
    found: dict[str, Any] = unknown | {"attempts": []} | (report.status if report else {})
    current = bool(report and report.job == snapshot.job["metadata"]["uid"])
    state, word, reason = _judge(release, snapshot)
    last = found["attempts"][-1] if found["attempts"] else {}
    if current and state == "stopped" and last.get("reason") == "unsaved":
        state, reason = "failed", "the stop could not save"
    if not (current and any(index_of(pod) == 0 for pod in snapshot.running)):
        found["phase"] = None
        if last and last["reason"] is None:
            last["reason"] = "unknown"
    return found | {"state": state, "scheduler": {"id": snapshot.name, "state": word, "reason": reason}}


def newest_report(snapshot: Snapshot) -> Report | None:
    """What is published is fuller, but a pod's last words are there even if it could not publish."""
    published = Report.decode(snapshot.published)
    endings = [exit_of(pod) or {} for pod in snapshot.pods if index_of(pod) == 0]
    last = Report.decode(endings[-1].get("message")) if endings else None
    if not (last and last.status):
        return published
    agrees = published and published.job == last.job and published.status.get("state") != "running"
    return published if agrees else last


def _judge(release: Release, snapshot: Snapshot) -> tuple[str, str, str]:
    """Our word for the state, the Job's, and the reason."""
    if snapshot.condition("Complete", "SuccessCriteriaMet"):
        return "finished", "Complete", ""
    if failure := snapshot.condition("Failed", "FailureTarget"):
        if f"exit code {STAY_STOPPED} " in failure["message"]:
            return "running" if snapshot.running else "stopped", "Failed", "stopped on request"
        return "failed", "Failed", _cause(snapshot, failure["message"])
    if snapshot.suspended and snapshot.running:
        return "running", "Suspended", "its pods are saving"
    if snapshot.stop_asked:
        return "stopped", "Suspended", ""
    if snapshot.suspended:
        return "pending", "Suspended", "waiting for its queue"
    reason = hindrance(release, snapshot)
    return ("running", "Running", reason) if snapshot.running else ("pending", "Pending", reason)


def _cause(snapshot: Snapshot, message: str) -> str:
    """The Job's message names the pod that broke a rule. After too many crashes, the last one speaks."""
    crashed = [pod for pod in snapshot.pods if (exit_of(pod) or {}).get("exitCode") not in (None, 0, 75)]
    named = [pod for pod in crashed if f"/{pod['metadata']['name']} " in message]
    if not crashed:
        return message
    pod = (named or crashed)[-1]
    ended = exit_of(pod) or {}
    report = Report.decode(ended.get("message"))
    words = report.error if report else ended.get("message", "").strip().rpartition("\n")[2]
    memory = " for lack of memory; raise resources.memory" if ended.get("reason") == "OOMKilled" else ""
    parts = ["" if named else message, f"pod {index_of(pod)} exited with {ended['exitCode']}{memory}", words]
    return ": ".join(filter(None, parts))


def hindrance(release: Release, snapshot: Snapshot) -> str:
    """Why a pod does not run yet, or does not exist."""
    live = [pod for pod in snapshot.pods if pod["status"]["phase"] in ("Pending", "Running")]
    for pod in live:
        waits = [c for c in pod["status"].get("conditions", []) if c["type"] == "PodScheduled"]
        waits = [c for c in waits if c["status"] == "False"]
        waits += [
            s["state"]["waiting"]
            for s in pod["status"].get("containerStatuses", [])
            if "waiting" in s["state"]
        ]
        if waits:
            words = [f"pod {index_of(pod)}", waits[0].get("reason"), waits[0].get("message")]
            return ": ".join(filter(None, words))
    done = snapshot.job["status"].get("succeeded", 0)
    return refusal(release, snapshot) if len(live) + done < snapshot.job["spec"]["parallelism"] else ""


def refusal(release: Release, snapshot: Snapshot) -> str:
    """Why the API server turned the Job's pods down. Only an event tells."""
    selector = f"--field-selector=involvedObject.uid={snapshot.job['metadata']['uid']}"
    events = sorted(release.get("events", selector), key=lambda event: event.get("lastTimestamp") or "")
    refused = [event["message"] for event in events if event["reason"] == "FailedCreate"]
    return refused[-1] if refused else ""
