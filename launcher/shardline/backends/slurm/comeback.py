"""Bringing a job back: by requeueing it, or through a successor, and away from nodes that fail it."""

from collections.abc import Callable
from contextlib import suppress

from shardline.backends.slurm import commands, state
from shardline.backends.slurm.commands import Listed, SlurmError
from shardline.backends.slurm.ledger import Ledger, bad_nodes
from shardline.backends.slurm.plan import Plan


class Comeback:
    def __init__(
        self, plan: Plan, script: str, ledger: Ledger, me: Listed, say: Callable[[str], None]
    ) -> None:
        self.plan, self.script, self.ledger, self.me, self.say = plan, script, ledger, me, say
        self.successor: str | None = None

    def insure(self) -> None:
        """Where Slurm will not requeue, the successor waits from the start, in case this node dies."""
        if not self.me.requeues:
            try:
                self._queue_successor()
            except SlurmError as error:
                self.say(f"warning: no successor could be queued yet: {error}")

    def renounce(self) -> None:
        if self.successor:
            commands.cancel(self.successor)

    def arrange(self) -> None:
        """Raises SlurmError if there is no way back."""
        if self.me.requeues:
            # Said first, since the requeue ends this process within seconds.
            self.say(f"Requeueing job {self.me.id}.")
            try:
                excluded = self.exclusions()
                commands.call("scontrol", "requeue", self.me.id)
                self.keep_off(self.me.id, excluded)
                return
            except SlurmError as error:
                now = commands.look_up(self.me.id)
                if now and now.restarts != self.me.restarts:
                    return
                self.say(f"Slurm did not requeue it: {error}")
        waiting = self.successor and commands.look_up(self.successor)
        successor = waiting.id if waiting and waiting.active else self._queue_successor()
        self.say(f"Job {successor} will carry the run on.")
        self.keep_off(successor, self.exclusions())

    def exclusions(self) -> list[str]:
        """The nodes that have failed the job too often, as far as it can do without them."""
        excluded: list[str] = []
        for node in bad_nodes(self.ledger.stays()):
            try:
                commands.sbatch("--test-only", *self._arguments([*excluded, node]))
                excluded.append(node)
            except SlurmError:
                self.say(f"warning: {node} has failed this job more than once, but it cannot run without it.")
        return excluded

    def keep_off(self, job_id: str, excluded: list[str]) -> None:
        """Slurm allows this only once the job waits again. If it fails, the next allocation tries anew."""
        if excluded:
            with suppress(SlurmError):
                commands.call("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={self._hosts(excluded)}")
                self.say(f"Job {job_id} keeps off {', '.join(excluded)}, after repeated failures there.")

    def _queue_successor(self) -> str:
        after = f"--dependency=afternotok:{self.me.id}"
        job_id = commands.sbatch(after, "--kill-on-invalid-dep=yes", *self._arguments([]), self.ledger.job)
        self.successor = job_id if self.plan.index is None else f"{job_id}_{self.plan.index}"
        state.record(self.ledger.folder, self.ledger.job, self.successor, self.me.name, follows=self.me.id)
        return self.successor

    def _arguments(self, excluded: list[str]) -> list[str]:
        arguments = [f"--job-name={self.me.name}"]
        if excluded:
            arguments.append(f"--exclude={self._hosts(excluded)}")
        if self.plan.index is not None:
            arguments.append(f"--array={self.plan.index}")
        return [*arguments, self.script]

    def _hosts(self, excluded: list[str]) -> str:
        return ",".join(filter(None, (self.plan.exclude, *excluded)))
