"""`patchgym serve`, with a real sampler."""

import json
import signal
import socket
import subprocess
from functools import partial

import anthropic
import openai
import pytest
from support.tiny_models import tiny_model, tiny_tokenizer
from support.training import command
from typer.testing import CliRunner

from patchgym.cli.main import app
from patchgym.errors import InputError
from patchgym.gateway import serving
from patchgym.records import Call

GO = [{"role": "user", "content": "Go"}]


def test_serve_answers_both_clients_records_calls_and_stops_cleanly(tmp_path):
    model, log = tiny_model(tmp_path / "model"), tmp_path / "calls.jsonl"
    flags = ["--port", 0, "--api-key", "k", "--calls", log, "--json", "--set", "seed=1"]
    flags += ["--set", "sampling.max_tokens=12", "--set", "context=200"]
    with subprocess.Popen(
        command("serve", "--model", model, *flags), stdout=subprocess.PIPE
    ) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="k")
            assert [each.id for each in client.models.list()] == [str(model)]
            first = client.chat.completions.create(model="m", messages=GO).choices[0].message
            client.chat.completions.create(model="m", messages=GO)
            history = [*GO, {"role": "assistant", "content": first.content}, *GO]
            other = anthropic.Anthropic(base_url=url, api_key="k")
            usage = other.messages.create(model="m", messages=history, max_tokens=5).usage
            for own in ({"temperature": 0}, {"seed": 5}):
                ask = partial(client.chat.completions.create, model="m", messages=GO, **own)
                whole = ask(max_tokens=60).choices[0].message.content
                parts = [each.choices[0].delta.content for each in ask(max_tokens=60, stream=True)]
                assert "".join(filter(None, parts)) == whole
            assert len(list(filter(None, parts))) > 1
            with pytest.raises(openai.BadRequestError, match="context length"):
                client.responses.create(model="m", input="x" * 200)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
    one, two, three, *_ = map(Call.model_validate_json, log.read_bytes().splitlines())
    assert one.prompt_ids == two.prompt_ids and one.sampled_ids != two.sampled_ids
    whole = one.prompt_ids + one.sampled_ids
    assert three.prompt_ids[: len(whole)] == whole
    assert (usage.input_tokens, usage.output_tokens) == three.token_counts


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "PATCHGYM_API_KEY"),
        (["--port", "{taken}"], "address already in use"),
        (["--set", "sampling.temprature=0"], "did you mean 'temperature'"),
        (["--set", "sampler.name=vlm"], "did you mean 'vllm'"),
    ],
)
def test_bad_flags_are_refused_before_anything_loads(flags, cause, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(InputError, match=cause):
        flags = [flag.format(taken=other.getsockname()[1]) for flag in flags]
        arguments = ["serve", "--model", str(tmp_path / "absent"), "--port", "0", *flags]
        CliRunner().invoke(app, arguments, env={"PATCHGYM_API_KEY": None}, catch_exceptions=False)


async def test_a_reply_ends_at_the_models_own_stop_tokens(tmp_path, monkeypatch):
    def responder(sampler, chat, *_):
        raise LookupError(chat.stop_ids)

    stop = tiny_tokenizer().convert_tokens_to_ids("<|im_start|>")
    model = tiny_model(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [stop]}))
    monkeypatch.setattr(serving, "ServingResponder", responder)
    table = {"model": {"name": str(model), "threads": 1}, "sampler": {"name": "embedded"}}
    with pytest.raises(LookupError) as caught:
        await serving.serve_until_stopped(
            serving.ServeSettings.check(table, "serve"), "127.0.0.1", 0, None, None, print
        )
    assert stop in caught.value.args[0]
