import pytest
from support.sample_repo import write_sample_repo

from patchgym import InputError
from patchgym.training import demo


def test_the_demo_in_miniature(tmp_path, model, monkeypatch):
    """Its own recipe and code, on a tiny project and a model that learns nothing."""
    small = {"model.name": str(model), "warm_start.steps": 1, "train.steps": 1}
    small |= {"train.batch_size": 1, "train.group_size": 2, "train.refills": 0}
    load = demo.load_recipe
    monkeypatch.setattr(demo, "load_recipe", lambda path, changes: load(path, changes | small))
    monkeypatch.setattr(demo, "SOURCES", {str(write_sample_repo(tmp_path / "shop")): 4})
    monkeypatch.setattr(demo, "BUGS", demo.BUGS.model_copy(update={"test": 0.5}))
    out = tmp_path / "run"
    result = demo.run_demo(out, resume=True)
    assert (list(result.scores), result.hint) == (["start", "warm_start", "step 1"], "line")
    assert "repaired no held-out task" in demo.show_a_repair(out)
    assert demo.run_demo(out, resume=True) == result
    with pytest.raises(InputError, match="--resume"):
        demo.run_demo(out, resume=False)
