import pytest


@pytest.fixture
def deployed(monkeypatch):
    """Makes the `flower` runtime count as a deployment. Its sites get only messages, through `perform`."""
    for module in ("assembling", "soundness"):
        monkeypatch.setattr(f"fedsim.addons.{module}.DEPLOYMENT", "flower")
    return {"runtime": "flower"}
