"""A Sampler that plays the model from a script."""

import asyncio
from dataclasses import replace

from patchgym.records import Sample


class ScriptedSampler:
    """Answers with given texts: a list, or a function of the decoded prompt.

    A list is played from its start for each episode, and its last entry repeats. An entry may
    also be a tuple of token ids, or an exception to raise. With `canonical=False`, text is
    encoded piece by piece, so its ids are not those that the tokenizer would choose.
    """

    def __init__(self, chat, script, *, canonical=True):
        self.chat = chat
        self.script = script
        self.canonical = canonical
        self.version = 0
        self.requests = []
        self.samples = []

    async def sample(self, request):
        await asyncio.sleep(0)
        if callable(self.script):
            entry = self.script(self.chat.decode(request.prompt_ids))
        else:
            turn = sum(earlier.episode == request.episode for earlier in self.requests)
            entry = self.script[min(turn, len(self.script) - 1)]
        if isinstance(entry, BaseException):
            raise entry
        whole = (*(self._encode(entry) if isinstance(entry, str) else entry), request.stop_ids[0])
        ids = whole[: request.max_tokens]
        sample = Sample(ids, (-0.5,) * len(ids), "stop" if ids == whole else "length", self.version)
        self.requests.append(request)
        self.samples.append(sample)
        return sample

    def _encode(self, text):
        ids = self.chat.encode(text)
        if self.canonical:
            return ids
        added = self.chat.tokenizer.added_tokens_decoder
        pieces = []
        for token in ids:
            word = self.chat.decode([token])
            apart = token not in added and word.isascii() and len(word) > 3
            pieces += self.chat.encode(word[0]) + self.chat.encode(word[1:]) if apart else [token]
        return pieces

    async def publish(self, weights, version):
        self.version = version

    async def start(self):
        pass

    async def forget(self):
        pass

    async def pause(self):
        pass

    async def close(self):
        pass


class StreamingSampler(ScriptedSampler):
    """The same, shown `stride` tokens at a time."""

    stride = 1

    async def sample_stream(self, request):
        sample = await self.sample(request)
        for end in range(self.stride, len(sample.token_ids), self.stride):
            ids, logprobs = sample.token_ids[:end], sample.logprobs[:end]
            yield replace(sample, token_ids=ids, logprobs=logprobs, finish="length")
        yield sample
