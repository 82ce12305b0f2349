import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads would spin against the other worker's
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share nodes or exported models go to one parallel worker, and so does each file."""
    for item in items:
        folder = item.path.parent.name
        item.add_marker(
            pytest.mark.xdist_group(
                folder if folder in ("cluster", "distributed", "text") else str(item.path)
            )
        )


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets. Tests that need it are skipped only where it is not named."""
    folder = os.environ.get("RERANK_TEST_DATA")
    if not folder:
        pytest.skip("RERANK_TEST_DATA does not name the folder of public data sets")
    assert Path(folder).is_dir(), f"RERANK_TEST_DATA is {folder}, which is no folder"
    return Path(folder).resolve()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
