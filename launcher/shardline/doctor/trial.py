"""Starts this node's ranks for the tests that need torch, and collects what they measured."""

import json
import re
import socket
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from shardline.doctor.findings import Finding
from shardline.doctor.judgement import Measured
from shardline.run.files import read_json

STAGES = {
    "start": ("start torch on its device", "Reinstall torch for this machine, or have the GPU checked."),
    "product": ("multiply matrices", "Leave that node out of the job, and have its GPU checked."),
    "engine": ("import DeepSpeed", "Reinstall it: pip install --force-reinstall --no-deps deepspeed"),
    "meeting": (
        "reach the other ranks",
        "Let the nodes reach each other on any TCP port. SHARDLINE_ADDRESS names node 0, and "
        "NCCL_SOCKET_IFNAME the interface to use.",
    ),
    "collectives": (
        "finish an all-reduce",
        "Set NCCL_SOCKET_IFNAME to the interface between the nodes, and see what NCCL_DEBUG=INFO says. "
        "Within a node, try NCCL_P2P_DISABLE=1.",
    ),
}
GRACE = 10.0
"""How long the other ranks may go on after one has failed."""


@dataclass(frozen=True)
class Order:
    """What a rank is told. It keeps its answer in `report`, and rewrites that before each stage."""

    rank: int
    local_rank: int
    per_node: int
    nodes: int
    host: str
    address: str
    port: int
    listener: int | None
    report: str
    timeout: float


def run_trial(
    orders: list[Order], environment: dict[str, str], listener: socket.socket | None, timeout: float
) -> tuple[list[Measured], list[Finding]]:
    processes: list[subprocess.Popen[bytes]] = []
    deadline = time.monotonic() + timeout
    try:
        for order in orders:
            processes.append(_start(order, environment))
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + GRACE)
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        if listener:
            listener.close()

    measured, findings = [], []
    for order, code in zip(orders, codes, strict=True):
        report = read_json(Path(order.report)) or {"stage": "start"}
        if report.get("measured", {}).get("flops"):
            measured.append(Measured(**report["measured"]))
        # A rank that was only waiting for one that failed has nothing to add.
        if report["stage"] != "done" and (code is not None or not any(codes)):
            doing, fix = STAGES[report["stage"]]
            why = f"no end within {timeout:g} s" if code is None else _last_words(order, code)
            findings.append(Finding("problem", "ranks", f"rank {order.rank} could not {doing}: {why}", fix))
    return measured, findings


def _start(order: Order, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    logging = {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,NET",
        "NCCL_DEBUG_FILE": f"{order.report}.nccl",
    }
    with open(f"{order.report}.log", "wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "shardline_training.doctor", json.dumps(asdict(order))],
            env=environment | logging,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[] if order.listener is None else [order.listener],
        )


def _last_words(order: Order, code: int) -> str:
    lines = Path(f"{order.report}.log").read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]+(Error|Exception): ", line)]
    return (errors or lines or [f"exit code {code}"])[-1][:400]
