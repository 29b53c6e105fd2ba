import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fedsim
from fedsim.training import channels_last

from support import build, run, sites


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=30)
@given(pairs(3, 6), pairs(1, 3), pairs(1, 3), pairs(0, 2))
def test_a_product_of_patches_is_the_convolution(image, kernel, stride, margin):
    draws = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=draws).double() for shape in ((2, 3, *image), (4, 3, *kernel), (4,))]
    torch.testing.assert_close(channels_last.convolve(*given, stride, margin), torch.conv2d(*given, stride, margin))


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False) if self.training else super().forward(x)


@pytest.mark.parametrize(("container", "is_used"), [(nn.Sequential, True), (Recomputed, False)])
def test_training_with_patches_gives_the_same_model(container, is_used, monkeypatch):
    def model(outputs):
        others = nn.Conv2d(4, 4, 3, padding="same"), nn.Conv2d(4, 4, 3, padding=2, dilation=2)
        return container(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), *others, nn.Flatten(), nn.Linear(64, outputs))

    scenario = sites(3, 5, shape=(2, 8, 8)) | {"model": model, "train": {"batch_size": 2}}
    scenario["runtime"] = {"precision": "float64", "vectorize": False}
    usual, calls, convolve = run(**scenario), [], channels_last.convolve
    monkeypatch.setattr(channels_last, "_LARGE", 1)
    monkeypatch.setattr(channels_last, "_PIXELS_PER_CHANNEL", 100)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert bool(build(**scenario).client.model.channels_last) == is_used
    monkeypatch.setattr(channels_last, "convolve", lambda *given: calls.append(given[1].shape) or convolve(*given))
    torch.testing.assert_close(run(**scenario).weights, usual.weights, rtol=0, atol=1e-10)
    assert set(calls) == {(4, 2, 3, 3)}
    assert (len(calls) >= 3 * (2 + 3)) == is_used  # a call for each step, besides the trial's


def test_a_client_that_views_its_weights_gets_only_the_images_turned(monkeypatch):
    class Clamping(fedsim.Client):
        def after_each_step(self, weights, instruction, state):
            for tensor in weights.values():
                tensor.view(-1).clamp_(-0.2, 0.2)

    class Noting(nn.ReLU):
        def forward(self, x):
            are_last.append(x.stride(1) == 1)
            return super().forward(x)

    def model(outputs):
        return nn.Sequential(nn.Conv2d(2, 4, 3), Noting(), nn.Flatten(), nn.Linear(144, outputs))

    scenario = sites(3, 5, shape=(2, 8, 8)) | {"model": model, "client": Clamping, "train": {"batch_size": 2}}
    scenario["runtime"], are_last = {"precision": "float64"}, []
    turned = run(**scenario)
    assert sum(are_last) >= 3 * (2 + 3)  # each step, besides the trial's
    monkeypatch.setattr("fedsim.runtimes.plan.find_kernels", lambda *given: frozenset())
    torch.testing.assert_close(turned.weights, run(**scenario).weights, rtol=0, atol=1e-10)
