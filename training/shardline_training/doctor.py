"""A rank of `shardline doctor`: it times a matrix product, an all-reduce, and its links to its neighbours."""

import importlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from shardline.doctor import transport
from shardline.doctor.judgement import Measured
from shardline.doctor.trial import Order
from shardline.run.files import write_json

SIDE = {"cuda": 8192, "cpu": 512}
PRODUCTS_SECONDS = {"cuda": 3.0, "cpu": 0.3}
ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 19}
REPEATS = 5
# The node's own process judges when it has taken too long.
FOREVER = timedelta(days=1)


def main() -> None:
    order = Order(**json.loads(sys.argv[1]))
    # Should the node's process be killed, this one must not wait for its peers for ever.
    signal.alarm(int(order.timeout) + 60)
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", order.local_rank) if gpu else torch.device("cpu")
    measured = Measured(order.rank, order.host, torch.cuda.get_device_name(device) if gpu else "cpu")

    def reach(stage: str) -> None:
        write_json(Path(order.report), {"stage": stage, "measured": asdict(measured)}, durable=False)

    if gpu:
        torch.cuda.set_device(device)
        measured.free_memory, measured.memory = torch.cuda.mem_get_info()
    reach("product")
    measured.flops, measured.right = _product(device)
    if order.nodes * order.per_node > 1:
        reach("meeting")
        _meet(order, device)
        reach("collectives")
        measured.all_reduce, measured.sums_right = _all_reduce(device)
        first = order.rank - order.local_rank
        measured.within = _best_link(range(first, first + order.per_node), device)
        measured.between = _best_link(range(order.local_rank, dist.get_world_size(), order.per_node), device)
        if gpu:
            measured.transport, measured.tcp_fix = _transport(order, device), transport.tcp_fix()
        dist.barrier()
    if order.local_rank == 0:
        reach("engine")
        os.environ["DS_ACCELERATOR"] = device.type
        importlib.import_module("shardline_training.engine.engine")
    reach("done")
    os._exit(0)


def _seconds(work: Callable[[], object], device: torch.device, times: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(times):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / times


def _product(device: torch.device) -> tuple[float, bool]:
    side, dtype, gpu = SIDE[device.type], torch.float32, device.type == "cuda"
    if gpu:
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    result = left @ right
    timings: list[float] = []
    end = time.monotonic() + PRODUCTS_SECONDS[device.type]
    while time.monotonic() < end or len(timings) < 2 * REPEATS:
        timings.append(_seconds(partial(torch.mm, left, right, out=result), device, REPEATS if gpu else 1))
    # A GPU is judged once it is hot. A CPU is judged at its best, since other processes interrupt it.
    seconds = min(timings[len(timings) // 2 :] if gpu else timings)
    # Multiplying both sides by one vector checks every element, at no more than a matrix's cost.
    probe = torch.randn(side, dtype=torch.float64)
    expected = left.cpu().double() @ (right.cpu().double() @ probe)
    error = (result.cpu().double() @ probe - expected).abs().max() / expected.std()
    return 2 * side**3 / seconds, bool(error < 0.05)


def _meet(order: Order, device: torch.device) -> None:
    world, gpu = order.nodes * order.per_node, device.type == "cuda"
    store = dist.TCPStore(
        order.address, order.port, world, order.rank == 0, FOREVER, master_listen_fd=order.listener
    )
    dist.init_process_group(
        "nccl" if gpu else "gloo",
        store=store,
        rank=order.rank,
        world_size=world,
        timeout=FOREVER,
        device_id=device if gpu else None,
    )
    # Training steers its ranks over gloo, which picks its interface in its own way.
    dist.barrier(dist.new_group(backend="gloo", timeout=FOREVER))


def _all_reduce(device: torch.device) -> tuple[float, bool]:
    world = dist.get_world_size()
    data = torch.full((ELEMENTS[device.type],), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(data)
    right = bool((data == world * (world + 1) / 2).all())
    seconds = min(_seconds(partial(dist.all_reduce, data.zero_()), device) for _ in range(REPEATS))
    return 2 * (world - 1) / world * data.nbytes / seconds, right


def partners(place: int, size: int) -> list[int | None]:
    """For each of three rounds, the neighbour in a ring with whom `place` exchanges, if any."""
    rounds: list[int | None] = [None, None, None]
    for low in range(size if size > 2 else size - 1):
        high = (low + 1) % size
        if place in (low, high):
            rounds[2 if size % 2 and not high else low % 2] = low + high - place
    return rounds


def _best_link(ring: range, device: torch.device) -> float | None:
    """An all-reduce is as slow on every rank, so only pairs can show which rank is at fault."""
    outgoing, incoming = torch.zeros(2, ELEMENTS[device.type], device=device)

    def exchange(peer: int) -> None:
        both = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
        for request in dist.batch_isend_irecv(both):
            request.wait()

    best = math.inf
    for partner in partners(ring.index(dist.get_rank()), len(ring)):
        dist.barrier()
        if partner is not None:
            best = min(best, *(_seconds(partial(exchange, ring[partner]), device) for _ in range(REPEATS)))
    return outgoing.nbytes / best or None


def _transport(order: Order, device: torch.device) -> str:
    if order.nodes == 1:
        direct = torch.cuda.can_device_access_peer(device, (order.local_rank + 1) % order.per_node)
        return "NVLink, xGMI or PCIe, peer to peer" if direct else "shared memory"
    log = Path(os.environ["NCCL_DEBUG_FILE"])
    named = transport.named_in_log(log.read_text(errors="replace")) if log.exists() else None
    return named or transport.in_this_process()


if __name__ == "__main__":
    main()
