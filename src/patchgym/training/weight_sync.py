"""Weight sync: the sampler gets the learner's weights, and shows that the two are one policy."""

from collections.abc import Sequence
from operator import sub
from statistics import fmean

from patchgym.errors import PatchgymError, faults_as
from patchgym.learner.learner import Learner
from patchgym.learner.terms import Row
from patchgym.records import Call, SampleRequest, derive_seed
from patchgym.rollout.actors import SamplerActor

_PROBE = [{"role": "user", "content": "Write a Python function."}]
_PROBE_TOKENS = 16
_CHECK_TOKENS = 8


class WeightSync:
    def __init__(self, actor: SamplerActor, learner: Learner, gap_limit: float) -> None:
        self.actor, self._learner, self._limit = actor, learner, gap_limit
        self._served: tuple[int, str] | None = None
        self._paused = False

    async def publish(self, version: int, digest: str) -> None:
        """Nothing, if the sampler has these weights. Calls in flight end first."""
        if self._served != (version, digest):
            with faults_as("sampler"):
                await self.actor.sampler.publish(self._learner.weights(), version)
            await self.check(version)
            self._served, self._paused = (version, digest), False

    async def check(self, version: int) -> None:
        """That the sampler serves the trainer's policy, on a few tokens."""
        prompt, seed = self.actor.chat.render(_PROBE), derive_seed("probe", version)
        with faults_as("sampler"):
            call = await self._probe(SampleRequest(prompt, _CHECK_TOKENS, seed), version)
            gap = self._gap(call, temperature=1.0)
        if not gap <= self._limit:
            raise PatchgymError(
                f"at version {version} the sampler's log-probs differ from the trainer's by "
                f"{gap:.3g} on average, over the limit of {self._limit:g}. Check that both run the "
                "same model in the same dtype, and that nothing else updates the sampler's weights"
            )

    async def pause(self) -> None:
        """Give the sampler's memory to the learner, until the next `publish`."""
        if not self._paused:
            self._served, self._paused = None, True
            with faults_as("sampler"):
                await self.actor.sampler.pause()

    async def start_afresh(self) -> None:
        if self.actor.deterministic:  # a resumed run has no cached prefixes
            with faults_as("sampler"):
                await self.actor.sampler.forget()

    async def current_call(self, calls: Sequence[Call], version: int) -> Call:
        """One that this version sampled: of these, or else one of their prompts anew."""
        for call in calls:
            if call.policy_version == version:
                return call
        request = SampleRequest(
            tuple(calls[0].prompt_ids),
            min(len(calls[0].sampled_ids), _PROBE_TOKENS),  # no longer, so that it fits too
            derive_seed("gap", version),
            temperature=self.actor.sampling.temperature,
        )
        return await self._probe(request, version)

    def checked_gap(self, gap: float | None, current: Call) -> float:
        """The mean log-prob gap: as an update has measured it, or else on this call."""
        if gap is None:
            gap = self._gap(current, self.actor.sampling.temperature)
        if not gap <= self._limit:
            raise PatchgymError(
                f"sampler and trainer are not one policy: their log-probs differ by {gap:.3g} on "
                f"average, over the limit of {self._limit:g}. Check that both have the same model "
                "and dtype, and that the sampler cuts off no tokens; or raise train.max_logprob_gap"
            )
        return gap

    def _gap(self, call: Call, temperature: float) -> float:
        [outputs] = self._learner.score([Row.of(call)], temperature=temperature)
        return fmean(map(abs, map(sub, outputs.logprobs.tolist(), call.logprobs)))

    async def _probe(self, request: SampleRequest, version: int) -> Call:
        """The version is compared, as a small update can hide in the noise of low precision."""
        sample = await self.actor.sampler.sample(request)
        if sample.policy_version != version:
            raise PatchgymError(
                f"the sampler serves version {sample.policy_version} of the weights, and the "
                f"trainer has version {version}: a publication was lost. Resume the run to "
                "publish again"
            )
        ids, logprobs = sample.token_ids, sample.logprobs
        return Call(prompt_ids=request.prompt_ids, sampled_ids=ids, logprobs=logprobs)
