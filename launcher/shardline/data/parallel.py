"""Ordered work on threads: tokenizing, hashing and reading release the GIL, and a kill leaves no worker."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from shardline.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Like `map`, looking a few items ahead. If `items` finds a fault, the results before it still come."""
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Result]] = deque()
    fault = None
    source = iter(items)
    try:
        while True:
            try:
                waiting.append(pool.submit(work, next(source)))
            except StopIteration:
                break
            except UserError as error:
                fault = error
                break
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
        if fault:
            raise fault
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
