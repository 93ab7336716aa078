"""The benchmark runs, on a tiny model, and refuses sides that disagree. Nothing here is timed."""

import pytest
import torch
from support.tiny_models import tiny_model

from benchmarks import subject
from benchmarks.compare import BenchError, figures
from benchmarks.report import measure
from benchmarks.side import Bench
from benchmarks.workloads import agent_update


@pytest.fixture
def bench(tmp_path):
    return Bench(str(tiny_model(tmp_path / "model")), "cpu", "float32", 1, str(tmp_path), shrink=8)


def test_a_speedup_is_over_the_fastest_peer_by_medians():
    def side(*seconds):
        return {"seconds": list(seconds), "peak_bytes": 2e9}

    found = figures(side(1, 2, 9), {"slow": side(20), "fast": side(5, 7)}, 0)
    assert (found["speedup"], found["peer"]) == (3, "fast")
    assert found["sides"]["patchgym"] == {"seconds": 2, "spread": [1, 9], "runs": 3, "peak_gb": 2}


@pytest.mark.full
def test_sides_that_disagree_get_no_figure(bench):
    subject.prepare(bench)
    assert agent_update.measure_merged(bench)["difference"] < 1e-4

    gradient = torch.load(path := bench.path("merged.gradient"))
    torch.save({name: 1.01 * part for name, part in gradient.items()}, path)
    with pytest.raises(BenchError, match="the gradients differ"):
        agent_update.measure_merged(bench)


@pytest.mark.full
@pytest.mark.parametrize("name", ["grpo_step", "agent_update", "sampling", "sft", "episodes"])
def test_both_sides_compute_the_same(bench, name):
    result = measure(bench, [name])
    assert result["errors"] == {}
    assert result["workloads"][name]["difference"] < 1e-4
