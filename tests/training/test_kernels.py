"""Shortcuts of the batched path, against plain torch."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedsim.exchange import products
from fedsim.tasks.classification import Classification


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("left", [(30, 10, 500), (300, 500)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_large_product_is_the_plain_one(left, is_transposed, monkeypatch):
    monkeypatch.setattr(products, "_HAS_ONEDNN", True)
    draws = torch.Generator().manual_seed(0)
    left, right = torch.randn(left, generator=draws), torch.randn(500, 200, generator=draws)
    if is_transposed:
        left, right = left.mT.contiguous().mT, right.T.contiguous().T
    exact = (left.double() @ right.double()).float()
    torch.testing.assert_close(products.product(left, right), exact, rtol=0, atol=2e-4)
    assert products.product(left.requires_grad_(), right).requires_grad


@pytest.mark.parametrize("classes", [2, 10, 40])
def test_the_gradient_of_a_classification_is_autograds(classes):
    draws = torch.Generator().manual_seed(classes)
    outputs = 30 * torch.randn(7, classes, generator=draws, dtype=torch.float64)
    targets, scale = torch.randint(classes, (7,), generator=draws), torch.arange(7.0)
    found = Classification(list(range(classes)), None, None).criterion_and_gradient(outputs, targets, scale)
    losses = cross_entropy(outputs.requires_grad_(), targets, reduction="none")
    torch.testing.assert_close(found, (losses, *torch.autograd.grad(losses, outputs, scale.double())))
