"""How the nodes of a doctor's job talk: through files, which also shows whether they share the folder."""

import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from shardline.node.job import Job
from shardline.run.files import read_json, write_json

POLL = 0.1
QUIET = 20.0
FAREWELL = 30.0


class Meeting:
    """Each node shows a fresh token, so that files which a killed job left behind answer nobody."""

    def __init__(self, run_dir: Path, job: Job, nodes: int) -> None:
        self.node, self.nodes, self.token = job.node, nodes, uuid.uuid4().hex
        self.folder = run_dir / f".doctor-{xxhash.xxh3_64_hexdigest(f'{job.id} {job.generation}'.encode())}"
        self.made = [folder for folder in (run_dir, *run_dir.parents) if not folder.exists()]
        self.tokens: list[str | None] = []

    def gather(
        self,
        topic: str,
        own: Any,
        timeout: float,
        on_wait: Callable[[list[int]], None] = lambda missing: None,
        among: list[Any] | None = None,
    ) -> list[Any]:
        """On node 0: what each node has said on the topic, with None for one that stayed silent.

        With `among`, an earlier gathering's result, it waits only for those that spoke then.
        """
        expected = [node for node in range(1, self.nodes) if among is None or among[node]]
        said: list[Any] = [{"token": self.token, "content": own}, *[None] * (self.nodes - 1)]

        def heard_all() -> bool:
            for node in expected:
                said[node] = said[node] or read_json(self.folder / f"{topic}-{node}.json")
            return all(said[node] for node in expected)

        if not _wait(heard_all, min(timeout, QUIET)) and timeout > QUIET:
            on_wait([node for node in expected if not said[node]])
            _wait(heard_all, timeout - QUIET)
        self.tokens = [entry and entry["token"] for entry in said]
        return [entry and entry["content"] for entry in said]

    def open(self) -> None:
        """On node 0, first of all."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)

    def answer(self, topic: str, content: Any) -> None:
        write_json(self.folder / f"{topic}.json", {"tokens": self.tokens, "content": content})

    def ask(self, topic: str, own: Any, timeout: float) -> Any:
        """On the other nodes: says its part, and returns node 0's answer, or None if none comes."""
        mine = self.folder / f"{topic}-{self.node}.json"

        def answered() -> Any:
            # Node 0 may not have made the folder yet, or may be clearing it at this moment.
            with suppress(OSError):
                if (read_json(mine) or {}).get("token") != self.token:
                    write_json(mine, {"token": self.token, "content": own})
            answer = read_json(self.folder / f"{topic}.json")
            return answer if answer and self.token in answer["tokens"] else None

        answer = _wait(answered, timeout)
        with suppress(OSError):
            mine.unlink()
        return answer and answer["content"]

    def close(self, patient: bool) -> None:
        """On node 0: removes all that the meeting made, once the others have read the last answer."""
        _wait(lambda: not any(self.folder.glob("*-*.json")), FAREWELL * patient)
        shutil.rmtree(self.folder, ignore_errors=True)
        for folder in self.made:
            with suppress(OSError):
                folder.rmdir()


def _wait(condition: Callable[[], Any], timeout: float) -> Any:
    deadline = time.monotonic() + timeout
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(POLL)
    return result
