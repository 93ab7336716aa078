"""Spreads the learner over the processes that torchrun's variables describe.

Only rank 0 runs the training loop. It sends each call to the other ranks, which wait in `follow`:

    if is_follower():
        follow()
    else:
        with open_learner(model, settings, seed=0) as learner: ...
"""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from patchgym import plugins  # noqa: F401  (terms may be of a class in a plugin's file)
from patchgym.distributed.lifeline import IDLE_TIMEOUT, FollowerLine, LeaderLine
from patchgym.errors import InputError, PatchgymError, describe
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.learner.worker import Crew, Result, Worker, share_of
from patchgym.models.hardware import apply_hardware
from patchgym.models.policy import Head
from patchgym.models.settings import ModelSettings

log = logging.getLogger(__name__)

_ANSWER_TIMEOUT = timedelta(hours=1)  # for a machine that vanishes without closing a connection
_CAUSE_WAIT_S = 5.0
_WATCH_EVERY_S = 0.5


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_follower() -> bool:
    return rank_count() > 1 and int(os.environ.get("RANK", 0)) > 0


@contextmanager
def open_learner(
    model: ModelSettings,
    settings: LearnerSettings,
    *,
    seed: int,
    head: Head = "tokens",
    watch: Callable[[], None] | None = None,
) -> Iterator[Learner]:
    """The learner, on rank 0 or in a lone process. The other ranks return when this ends.

    `watch` is called again and again until the ranks have met, and raises to give that up.
    """
    if rank_count() == 1:
        yield Learner(model, settings, seed=seed, head=head)
        return
    leader = _meet_watched(watch) if watch else _Leader()
    try:
        yield Learner(model, settings, seed=seed, head=head, crew=leader)
    finally:
        leader.close()


def follow() -> None:
    """Work for rank 0, and return when it has ended well. If any rank fails, the process exits.

    Signals are left to rank 0, so that it can still write a checkpoint.
    """
    rank = _Rank(IDLE_TIMEOUT)
    line, failure = FollowerLine(), None
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    try:
        while rank.obey():
            pass
    except Exception as error:
        kind = InputError if isinstance(error, InputError) else PatchgymError
        failure = kind(f"learner rank {dist.get_rank()} failed: {describe(error)}")
        log.debug("%s", failure, exc_info=True)
    line.end(failure)
    dist.destroy_process_group()


def _meet_watched(watch: Callable[[], None]) -> "_Leader":
    """torch's wait cannot be interrupted, so it is left to a thread that may be abandoned."""
    met: Future[_Leader] = Future()

    def meet() -> None:
        try:
            met.set_result(_Leader())
        except Exception as error:
            met.set_exception(error)

    watch()
    threading.Thread(target=meet, daemon=True).start()
    while not wait([met], _WATCH_EVERY_S).done:
        watch()
    if met.exception():
        watch()  # it knows the cause better
    return met.result()


def _loopback_store() -> dist.Store | None:
    """Where the ranks meet, if on one machine. torch's own would listen on every interface."""
    hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # by torchrun
    if hosted or is_follower() or os.environ["MASTER_ADDR"] not in ("127.0.0.1", "localhost"):
        return None
    address = "127.0.0.1", int(os.environ["MASTER_PORT"])
    listener = socket.create_server(address).detach()
    return dist.TCPStore(*address, is_master=True, multi_tenant=True, master_listen_fd=listener)


class _Rank(Crew):
    def __init__(self, timeout: timedelta) -> None:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        try:
            self._store = _loopback_store()
            dist.init_process_group(backend, timeout=timeout)
        except (RuntimeError, ValueError, OSError, KeyError) as error:
            raise PatchgymError(
                f"the {rank_count()} learner ranks could not meet: {describe(error)}. "
                "Start them with torchrun, or unset WORLD_SIZE"
            ) from error
        self.size = dist.get_world_size()

    def obey(self) -> bool:
        order: list[Any] = [None]
        dist.scatter_object_list(order, src=0)
        if order[0] is None:
            return False
        dist.gather_object(self.execute(*order[0]), dst=0)
        return True

    def execute(self, method: Callable[..., Any] | None, *args: Any) -> Any:
        """A method of the worker, or None to build it."""
        return self._run(method, *args) if method else self._build(*args)

    def _build(
        self, model: ModelSettings, head: Head, seed: int, shape: tuple[int, int], exact: bool
    ) -> None:
        if model.device != "cpu":
            # A launcher such as Ray shows each rank only its own device.
            index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
            model = model.model_copy(update={"device": f"cuda:{index}"})
            torch.cuda.set_device(index)
        if dist.get_rank():
            apply_hardware(model, exact)
            logging.getLogger("patchgym.models").setLevel(logging.ERROR)  # rank 0 says it all
        kind = torch.device(model.device).type
        mesh = init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard"))
        self.worker = Worker(model, head, seed, mesh if shape[0] > 1 else mesh["shard"])


class _Leader(_Rank):
    def __init__(self) -> None:
        super().__init__(_ANSWER_TIMEOUT)
        self._line = LeaderLine()
        self._broken: BaseException | None = None
        # A cancelled publication goes on in its thread, while the stopping run saves.
        self._turn = threading.Lock()

    def start(self, model: ModelSettings, head: Head, seed: int, shape: tuple[int, int]) -> None:
        self._order(None, model, head, seed, shape, torch.are_deterministic_algorithms_enabled())

    def call(self, method: Callable[..., Result], *args: Any) -> list[Result]:
        with self._turn:
            return self._order(method, *args)

    def close(self) -> None:
        with self._turn:
            failed = bool(self._broken or self._line.failure())
            self._broken = self._broken or PatchgymError("the learner was closed")
        if not failed:
            with suppress(RuntimeError):
                dist.scatter_object_list([None], [None] * self.size, src=0)
        self._line.end(failed)
        if dist.is_initialized():
            dist.destroy_process_group()

    def _order(self, method: Callable[..., Any] | None, *args: Any) -> list[Any]:
        if broken := self._broken or self._line.failure():  # the ranks are out of step for good
            raise broken
        orders = [(method, *share_of(rank, args)) for rank in range(self.size)]
        results: list[Any] = [None] * self.size
        try:
            dist.scatter_object_list([None], [None, *orders[1:]], src=0)
            own = self.execute(*orders[0])
            dist.gather_object(None, results, dst=0)
        except (RuntimeError, ValueError) as error:  # perhaps a collective that missed a rank
            ours = PatchgymError(f"learner rank 0 failed: {describe(error)}")
            self._broken = self._line.failure(_CAUSE_WAIT_S) or ours
            raise self._broken from error
        except BaseException as error:
            self._broken = error
            raise
        return [own, *results[1:]]
