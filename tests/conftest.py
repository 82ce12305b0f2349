import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets. Tests that need it are skipped only where it is not named."""
    folder = os.environ.get("RERANK_TEST_DATA")
    if not folder:
        pytest.skip("RERANK_TEST_DATA does not name the folder of public data sets")
    assert Path(folder).is_dir(), f"RERANK_TEST_DATA is {folder}, which is no folder"
    return Path(folder).resolve()
