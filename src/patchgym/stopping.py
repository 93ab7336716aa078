"""Runs a coroutine from any caller, and lets Ctrl-C and SIGTERM stop it at its next await."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_unanswered: ContextVar[threading.Event | None] = ContextVar("unanswered", default=None)


def run_to_end(work: Coroutine[Any, Any, Result]) -> Result:
    """After a signal, the work cleans up and KeyboardInterrupt is raised."""
    signalled, unanswered, context = threading.Event(), threading.Event(), copy_context()
    context.run(_unanswered.set, unanswered)
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(work, context=context)

    def cancel() -> None:
        if unanswered.is_set():  # or it would cut the clean-up short
            unanswered.clear()
            task.cancel()

    def stop() -> None:
        signalled.set()
        unanswered.set()
        log.info("stopping, with every finished step kept; signal again to stop at once")
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(cancel)

    def drive() -> Result:
        with runner:
            return loop.run_until_complete(task)

    try:
        with _on_first_signal(stop):
            if not _loop_is_running():
                return drive()
            with ThreadPoolExecutor(1) as thread:  # as in a notebook
                return thread.submit(drive).result()
    except asyncio.CancelledError:
        if not signalled.is_set():
            raise
    raise KeyboardInterrupt


def stop_if_signalled() -> None:
    """Stands in for an await, in long work that has none."""
    if (unanswered := _unanswered.get()) and unanswered.is_set():
        unanswered.clear()
        raise asyncio.CancelledError


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def _on_first_signal(act: Callable[[], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def handle(number: int, frame: object) -> None:
        restore()
        act()

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
