import pytest


@pytest.fixture
def deployed(monkeypatch):
    """Makes the `flower` runtime keep secrets, as a deployment does. Its sites get only messages."""
    monkeypatch.setattr("fedsim.runtimes.flower.FlowerRuntime.keeps_secrets", True)
    return {"runtime": "flower"}
