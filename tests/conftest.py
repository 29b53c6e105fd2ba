import gc
import logging
import os
from pathlib import Path

# Test processes run side by side, where threads that spin would slow all of them.
os.environ["OMP_NUM_THREADS"] = "1"
# Drawing takes longer than a tiny run. The tests of the report ask for it.
os.environ["FEDSIM_REPORT"] = "0"
# A test may import it before fedsim has turned its telemetry off.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if os.environ.get("FEDSIM_DATA"):
    os.environ["FEDSIM_DATA"] = str(Path(os.environ["FEDSIM_DATA"]).resolve())

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Else every full collection of garbage walks through all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def bugs_of_batching():
    """A run goes on after a bug in a batched path, one client at a time. The test must not pass all the same."""
    found = []

    def watch(record):
        if "a bug in fedsim's batched training" in record.getMessage():
            found.append(record.getMessage())
        return True

    logging.getLogger("fedsim").addFilter(watch)
    yield found
    logging.getLogger("fedsim").removeFilter(watch)
    assert not found


@pytest.fixture
def with_reports(monkeypatch):
    monkeypatch.delenv("FEDSIM_REPORT")
