"""Shortcuts of the batched path, against plain torch."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedsim.core import low_rank
from fedsim.core.low_rank import Factored
from fedsim.tasks.classification import Classification
from fedsim.training import recurrence


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("left", [(30, 10, 500), (300, 500)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_large_product_is_the_plain_one(left, is_transposed, monkeypatch):
    monkeypatch.setattr(low_rank, "_ONEDNN_IS_FASTER", True)
    draws = torch.Generator().manual_seed(0)
    left, right = torch.randn(left, generator=draws), torch.randn(500, 200, generator=draws)
    if is_transposed:
        left, right = left.mT.contiguous().mT, right.T.contiguous().T
    exact = (left.double() @ right.double()).float()
    for rows_vary in (False, True):
        torch.testing.assert_close(low_rank.product(left, right, rows_vary=rows_vary), exact, rtol=0, atol=2e-4)
    assert low_rank.product(left.requires_grad_(), right).requires_grad


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("layout", ["plain", "transposed", "with gaps", "shared"])
def test_large_products_for_each_client_are_the_batched_ones(layout, monkeypatch):
    monkeypatch.setattr(low_rank, "_ONEDNN_IS_FASTER", True)
    draws = torch.Generator().manual_seed(0)
    lefts, wide, totals = (torch.randn(2, *shape, generator=draws) for shape in [(120, 200), (200, 360), (120, 180)])
    rights = {
        "plain": wide[..., :180].contiguous(),
        "transposed": wide[..., :180].mT.contiguous().mT,
        "with gaps": wide[..., 180:],
        "shared": wide[:1, :1, :180].expand(2, 200, 180),
    }[layout]
    exact = lefts.double().bmm(rights.double()).float()
    expected = 0.9 * totals - 0.5 * exact
    low_rank.add_products(totals, lefts, rights, 0.9, -0.5)
    torch.testing.assert_close((low_rank.products(lefts, rights), totals), (exact, expected), rtol=0, atol=2e-4)


@pytest.mark.parametrize("has_biases", [True, False])
def test_an_lstm_for_one_client_at_a_time_equals_the_batched_one(has_biases, monkeypatch):
    torch.manual_seed(0)
    shapes = [(5, 3, 4, 6), (3, 4, 7), (3, 4, 7), (3, 28, 6), (3, 28, 7), *[(3, 28)] * 2 * has_biases]
    sequence, hidden, cell, *weights = leaves = [(0.5 * torch.randn(shape)).requires_grad_() for shape in shapes]

    def found(is_one_by_one):
        monkeypatch.setattr(recurrence, "_suits_onednn", lambda *given: is_one_by_one)
        outputs, last = recurrence.run_over_time("lstm", sequence, [hidden, cell], weights)
        return outputs, last, torch.autograd.grad(outputs.sin().sum() + (last[0] * last[1]).sum(), leaves)

    torch.testing.assert_close(found(True), found(False), rtol=0, atol=1e-5)


@pytest.mark.parametrize("onednn", sorted({False, torch.backends.mkldnn.is_available()}))
def test_a_sum_of_uneven_factors_leaves_out_the_padding(onednn, monkeypatch):
    monkeypatch.setattr(low_rank, "_ONEDNN_IS_FASTER", onednn)
    draws, lengths = torch.Generator().manual_seed(0), [700, 450, 3]
    left, right = torch.randn(3, 720, 150, generator=draws), torch.randn(3, 720, 250, generator=draws)
    scale, exact = torch.tensor([0.5, 0.2, 0.3]), torch.zeros(150, 250, dtype=torch.float64)
    for client, rows in enumerate(lengths):
        exact += scale[client] * left[client, :rows].double().T @ right[client, :rows].double()
        left[client, rows:] = right[client, rows:] = torch.nan
    torch.testing.assert_close(Factored(left, right, lengths).weighted_sum(scale), exact.float(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("classes", [2, 10, 40])
def test_the_gradient_of_a_classification_is_autograds(classes):
    draws = torch.Generator().manual_seed(classes)
    outputs = 30 * torch.randn(7, classes, generator=draws, dtype=torch.float64)
    targets, scale = torch.randint(classes, (7,), generator=draws), torch.arange(7.0)
    found = Classification(list(range(classes)), None, None).criterion_and_gradient(outputs, targets, scale)
    losses = cross_entropy(outputs.requires_grad_(), targets, reduction="none")
    torch.testing.assert_close(found, (losses, *torch.autograd.grad(losses, outputs, scale.double())))


def test_scratch_memory_is_used_again_only_when_no_view_of_it_is_left():
    like, shape = torch.zeros(1), (10, 2**20)
    view = low_rank._scratch(like, *shape)[:1].detach()
    address, other = view.data_ptr(), low_rank._scratch(like, *shape)
    assert other.shape == shape and other.data_ptr() != address
    del view
    assert low_rank._scratch(like, *shape).data_ptr() == address
