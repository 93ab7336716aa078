"""The model that scores a student's tokens in distillation: loaded here, or behind vLLM."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import httpx
import torch

from patchgym.algorithms.base import Score
from patchgym.errors import InputError, PatchgymError, describe
from patchgym.evaluation.subjects import API_KEY, endpoint_of
from patchgym.learner.learner import Learner
from patchgym.learner.settings import LearnerSettings
from patchgym.learner.terms import Outputs, Row
from patchgym.models.loading import load_tokenizer
from patchgym.models.locating import as_saved
from patchgym.models.settings import ModelSettings
from patchgym.records import Call

_CALLS_AT_ONCE = 32
_TIMEOUT_S = 1800
_PROBED_IDS = 2048


@contextmanager
def open_teacher(name: str, student: ModelSettings, settings: LearnerSettings) -> Iterator[Score]:
    """A local teacher runs on the student's device, in its precision."""
    tokenizer = load_tokenizer(student)
    if url := endpoint_of(name):
        key = os.environ.get(API_KEY)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        root = url.removesuffix("/v1")
        with httpx.Client(base_url=root, headers=headers, timeout=_TIMEOUT_S) as client:
            server = _Server(client)
            server.check_vocabulary(tokenizer)
            yield server.score
        return
    model = ModelSettings(name=name, **student.model_dump(include={"device", "dtype", "threads"}))
    theirs = load_tokenizer(model).get_vocab()
    for token, number in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if theirs.get(token) != number:
            has = f"the id {theirs[token]}" if token in theirs else "no id"
            raise _other_vocabulary(name, f"{token!r} is id {number}, and has {has} for it")
    own = LearnerSettings(micro_batch_tokens=settings.micro_batch_tokens)
    yield Learner(as_saved(model), own, seed=0).score


def teacher_kl(teacher: Score, calls: Sequence[Call]) -> float:
    """For each token, from the policy that sampled these calls to the teacher."""
    scored = zip(calls, teacher(list(map(Row.of, calls))), strict=True)
    pairs = (zip(call.logprobs, each.logprobs.tolist(), strict=True) for call, each in scored)
    return fmean(own - theirs for call in pairs for own, theirs in call)


class _Server:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def check_vocabulary(self, tokenizer: Any) -> None:
        """A server does not list its tokens, so some are spelled out: a spread, and the last."""
        size = len(tokenizer)
        ids = [*range(0, size, size // _PROBED_IDS + 1), *range(max(size - 32, 0), size)]
        if self._ask("/detokenize", {"tokens": ids})["prompt"] != tokenizer.decode(ids):
            raise _other_vocabulary(str(self._client.base_url), "the same ids spell another text")

    def score(self, rows: Sequence[Row]) -> list[Outputs]:
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
            return list(threads.map(self._score, rows))

    def _score(self, row: Row) -> Outputs:
        tokens = list(row.tokens)
        request = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        scored = self._ask("/v1/completions", request)["choices"][0]["prompt_logprobs"]
        logprobs = torch.tensor([scored[at][str(tokens[at])]["logprob"] for at in row.positions])
        return Outputs(logprobs, torch.zeros_like(logprobs))

    def _ask(self, path: str, body: dict[str, Any]) -> Any:
        place = f"the teacher at {self._client.base_url}"
        try:
            response = self._client.post(path, json=body)
        except httpx.HTTPError as error:
            raise PatchgymError(
                f"cannot reach {place}: {describe(error)}. Is it running?"
            ) from None
        if not response.is_success:
            raise (InputError if response.is_client_error else PatchgymError)(
                f"{place} answered {path} with {response.status_code}: {response.text[:300]}. It "
                f"must be vLLM, with the student's vocabulary, room for budgets.context, and any "
                f"key in {API_KEY}"
            )
        return response.json()


def _other_vocabulary(teacher: str, difference: str) -> InputError:
    return InputError(
        f"distill.teacher: {teacher} has another vocabulary than the student ({difference}), so "
        "it cannot score the student's tokens. Choose a teacher of the same family, or train on "
        "this one's text: `patchgym eval --split train`, then `patchgym export-data`"
    )
