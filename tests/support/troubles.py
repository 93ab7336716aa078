"""Failures for a forked command to meet. Each function sets one up in the calling process."""

import errno
import os
import resource

import torch
from safetensors import SafetensorError

from patchgym.learner.worker import Worker
from patchgym.models import lora
from patchgym.runs.chain import Log
from patchgym.sampling.embedded import EmbeddedSampler


def files_end_at(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def no_room_for_the_second_step():
    """Room is made at once, as when another program frees the disk."""
    append = Log.append

    def failing(log, fields):
        if (fields.get("kind"), fields.get("step")) == ("step", 2):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(log, fields)

    Log.append = failing


def no_room_for_the_model():
    def failing(*arguments):
        raise SafetensorError("Error while serializing: I/O error: No space (os error 28)")

    lora.save_tensors = failing


def no_memory_in_the_second_update():
    backward, calls = Worker.backward, []

    def failing(*arguments):
        calls.append(backward(*arguments))
        if len(calls) == 2:
            torch.empty(2**60, dtype=torch.uint8)
        return calls[-1]

    Worker.backward = failing


def sampler_dies_after_the_first_step():
    sample = EmbeddedSampler.sample

    async def failing(sampler, request):
        failing.dead |= sampler.version == 1 and bool(request.episode)
        if failing.dead:
            raise ConnectionRefusedError("nobody listens")
        return await sample(sampler, request)

    failing.dead = False
    EmbeddedSampler.sample = failing


def third_step_overflows():
    step, rates = Worker.step, iter([1e-2, 1e-2, 1e30])

    def failing(worker, rate, scale):
        step(worker, next(rates), scale)

    Worker.step = failing
