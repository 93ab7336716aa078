"""Many things at once, with the first error and no other."""

import asyncio
import ctypes
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_OMP_PAUSE_SOFT = 1  # from omp.h


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_math_threads() -> None:
    """End the OpenMP team of the calling thread, which its next tensor operation starts anew.

    With more such threads than cores, even idle ones, GNU OpenMP sleeps between operations
    instead of spinning, and that halves torch's speed.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


async def map_bounded(
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item], limit: int
) -> list[Result]:
    """`work` on each item, `limit` at a time, in order. An error cancels and awaits the rest."""
    results: dict[int, Result] = {}
    pending = iter(enumerate(items))

    async def worker() -> None:
        for index, item in pending:
            results[index] = await work(item)

    async with task_group() as group:
        for _ in range(min(limit, len(items))):
            group.create_task(worker())
    return [results[index] for index in range(len(items))]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raises the first error, and no group of them."""
    first: BaseException | None = None
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    if first:
        raise first  # outside the handler, so that it keeps its own cause
