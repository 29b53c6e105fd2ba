import pytest
import torch

from fedsim import Client

from support import run


@pytest.fixture
def agree(monkeypatch):
    """Asserts that both paths give one model, and that the batched one never fell back."""

    def check(runtime=None, **overrides):
        runtime = {"precision": "float64"} | (runtime or {})
        plain = run(runtime=runtime | {"vectorize": False}, **overrides)
        with monkeypatch.context() as patch:
            patch.setattr(Client, "work", lambda *arguments: pytest.fail("the plain loop was used"))
            batched = run(runtime=runtime, **overrides)
        torch.testing.assert_close(batched.weights, plain.weights, rtol=0, atol=1e-10)
        assert list(batched.history["train_loss"]) == pytest.approx(list(plain.history["train_loss"]), abs=1e-10)
        assert list(batched.history["bytes_up"]) == list(plain.history["bytes_up"])

    return check
