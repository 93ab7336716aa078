import pytest
from support.sample_repo import write_sample_repo

from patchgym import InputError
from patchgym.demo import story
from patchgym.runs.folder import RunFolder


def test_the_demo_in_miniature(tmp_path, model, monkeypatch):
    """Its own recipe and code, on a tiny project and a model that learns nothing."""
    small = {"model.name": str(model), "train.steps": 1, "train.batch_size": 1}
    small |= {"train.group_size": 2, "agent.ranked": 4, "agent.samples": 1}
    small |= {"sampling.max_tokens": 4}
    load = story.load_recipe
    monkeypatch.setattr(story, "load_recipe", lambda path, changes: load(path, changes | small))
    monkeypatch.setattr(story, "SOURCES", {str(write_sample_repo(tmp_path / "shop")): 4})
    monkeypatch.setattr(story, "BUGS", story.BUGS.model_copy(update={"test": 0.5}))
    monkeypatch.setattr(story, "_FIX_ATTEMPTS", 2)
    out = tmp_path / "run"
    shown = story.run_demo(out, resume=True)
    assert (list(shown.result.scores), shown.result.hint) == (["search", "start", "step 1"], "none")
    assert f"patchgym fix {out / 'checkout'}" in shown.repair
    attempts = {
        row["phase"]: row.get("attempts") for row in RunFolder(out).episodes(outcomes=False)
    }
    assert attempts["eval"] and not attempts["train"]
    assert story.run_demo(out, resume=True).result == shown.result
    with pytest.raises(InputError, match="--resume"):
        story.run_demo(out, resume=False)
