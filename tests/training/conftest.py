import pytest
import torch

from fedsim import Client
from fedsim.models.operations import Recording
from fedsim.training.vmap_gradients import VmapGradients

from support import run


@pytest.fixture
def agree(monkeypatch):
    """Asserts that both paths give one model, and that the batched one never fell back.

    With `is_replayed`, neither the loss nor the penalty may need `vmap` over the weights.
    """

    def check(runtime=None, is_replayed=False, tolerance=1e-10, **overrides):
        runtime = {"precision": "float64"} | (runtime or {})
        with monkeypatch.context() as patch:
            patch.setattr("fedsim.runtimes.plan.record", lambda *arguments: Recording())  # DP-SGD would replay it
            plain = run(runtime=runtime | {"vectorize": False}, **overrides)
        with monkeypatch.context() as patch:
            patch.setattr(Client, "work", lambda *arguments: pytest.fail("the plain loop was used"))
            if is_replayed:
                patch.setattr(VmapGradients, "__init__", lambda *arguments: pytest.fail("vmap was used"))
            batched = run(runtime=runtime, **overrides)
        torch.testing.assert_close(batched.weights, plain.weights, rtol=0, atol=tolerance)
        if "privacy" not in overrides:
            losses = list(plain.history["train_loss"])
            assert list(batched.history["train_loss"]) == pytest.approx(losses, abs=tolerance)
        assert list(batched.history["bytes_up"]) == list(plain.history["bytes_up"])

    return check
