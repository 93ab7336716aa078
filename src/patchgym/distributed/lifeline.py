"""Ends every rank when one is lost, and tells rank 0 why.

A collective that misses a rank hangs under NCCL, and under gloo names no cause. So each follower
keeps one more connection to rank 0, with a thread at each end. A death closes it at once.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from patchgym.errors import PatchgymError

log = logging.getLogger(__name__)

IDLE_TIMEOUT = timedelta(days=14)  # followers have nothing to do during rollouts
_SEND_TIMEOUT = timedelta(seconds=30)
_GRACE_S = 0.5  # for news of a death to overtake the errors that it causes on other ranks


class FollowerLine:
    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=IDLE_TIMEOUT)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def end(self, failure: PatchgymError | None) -> None:
        """Returns only if the whole run ended well."""
        with suppress(RuntimeError):
            dist.send_object_list([failure], dst=0, group=self._group)
        self._listener.join()

    def _listen(self) -> None:
        status = torch.tensor([PatchgymError.exit_status])
        try:
            dist.recv(status, src=0, group=self._group)
        except RuntimeError:
            log.error("Learner rank %d stops, because rank 0 is gone.", dist.get_rank())
        if status:
            os._exit(int(status))  # the main thread may be in a collective that will never end


class LeaderLine:
    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=IDLE_TIMEOUT)
        self._followers = range(1, dist.get_world_size())
        self._failures: list[PatchgymError] = []
        self._dismissed = threading.Event()
        self._lock = threading.Lock()
        self._listeners = [
            threading.Thread(target=self._listen, args=(rank,), daemon=True)
            for rank in self._followers
        ]
        for listener in self._listeners:
            listener.start()

    def failure(self, wait_s: float = 0) -> PatchgymError | None:
        """What happened to the first follower that was lost."""
        return self._failures[0] if self._dismissed.wait(wait_s) and self._failures else None

    def end(self, failed: bool) -> None:
        self._dismiss(failed)
        for listener in self._listeners:
            listener.join(_SEND_TIMEOUT.total_seconds())

    def _dismiss(self, failed: bool) -> None:
        with self._lock:
            if self._dismissed.is_set():
                return
            self._dismissed.set()
            status = torch.tensor([PatchgymError.exit_status * failed])
            for rank in self._followers:
                with suppress(RuntimeError):  # it is gone already
                    self._group.send([status], rank, 0).wait(_SEND_TIMEOUT)
            if failed and torch.cuda.is_available():
                dist.distributed_c10d._abort_process_group()  # frees a thread that waits for NCCL

    def _listen(self, rank: int) -> None:
        words: list[Any] = [None]
        try:
            dist.recv_object_list(words, src=rank, group=self._group)
            failure, place = words[0], len(self._followers)
        except (RuntimeError, ValueError):
            place = 0
            failure = PatchgymError(
                f"learner rank {rank} died: it was killed, perhaps for lack of memory, or its "
                "machine was lost. Resume the run from its last checkpoint"
            )
        if failure and not self._dismissed.is_set():
            self._failures.insert(place, failure)
            time.sleep(_GRACE_S)
            self._dismiss(failed=True)
