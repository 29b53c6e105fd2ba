import pytest


@pytest.fixture
def deployed(monkeypatch):
    """Makes the `flower` runtime count as a deployment. Its sites get only messages, through `perform`."""
    monkeypatch.setattr("fedsim.transforms.build.DEPLOYMENT", "flower")
    return {"runtime": "flower"}
