import logging
import os
from functools import cache
from pathlib import Path

import pytest

# The models are tiny, and threads that must share their cores with other tests collapse.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["UV_PYTHON_DOWNLOADS"] = "never"

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """family -> the folder of its tiny model."""
    from support.tiny_models import tiny_model

    return cache(lambda family="llama": tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def model(saved):
    return saved()


@pytest.fixture(autouse=True)
def _logger_as_it_was():
    """`train` switches progress messages on, for the whole process."""
    log = logging.getLogger("patchgym")
    level, handlers = log.level, list(log.handlers)
    yield
    log.setLevel(level)
    log.handlers = handlers


@pytest.fixture(scope="session")
def shared_data():
    """Public datasets that are kept beside the checkout, not in it."""
    if not DATA.is_dir():
        pytest.skip("the real datasets are not at ../shared/data")
    return DATA
