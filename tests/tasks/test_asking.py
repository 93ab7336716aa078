import pytest
from support.endpoints import serving
from support.tiny_models import tiny_model

from patchgym.cli.asking import model_settings, open_model
from patchgym.errors import InputError


async def test_an_endpoint_is_asked_with_the_settings_that_concern_it():
    with serving(str.upper) as endpoint:
        settings, others = model_settings(endpoint.url, ["limit=3", "Sampling.temperature=0.5"])
        async with open_model(settings) as (ask, facts):
            assert await ask("hello", seed=7) == "HELLO"
    assert others == ["limit=3"]
    assert endpoint.requests[0]["temperature"] == 0.5
    assert facts["the model"] == {"served_name": "stand-in"}


async def test_a_reply_that_is_cut_off_and_a_prompt_that_does_not_fit_give_no_text(tmp_path):
    limits = ["sampling.max_tokens=2", "budgets.context=64"]
    settings, _ = model_settings(str(tiny_model(tmp_path)), limits)
    async with open_model(settings) as (ask, _):
        assert await ask("hello", seed=0) == await ask("hello " * 100, seed=0) == ""


def test_a_models_setting_without_a_model_is_refused():
    with pytest.raises(InputError, match="name one with --model"):
        model_settings(None, ["served_name=big"])
