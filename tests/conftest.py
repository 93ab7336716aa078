import os
from pathlib import Path

import pytest

# The models are tiny, and threads that must share their cores with other tests collapse.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["UV_PYTHON_DOWNLOADS"] = "never"

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Public datasets that are kept beside the checkout, not in it."""
    if not DATA.is_dir():
        pytest.skip("the real datasets are not at ../shared/data")
    return DATA
