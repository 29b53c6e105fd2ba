"""Replies beyond their budget."""

from pathlib import Path

import pytest
import torch

from fedsim import Part, Reply, Updates
from fedsim.core import spill
from fedsim.core.round import Op, Request, Round
from fedsim.core.spill import Overflow, by_columns

from support import ROOT, run

LIKE = {
    "matrix": torch.zeros(3, 5),
    "scalar": torch.tensor(0),
    "empty": torch.zeros(0, 2),
    "odd": torch.zeros(3).half(),
}


@pytest.fixture(autouse=True)
def _few_values_at_once(monkeypatch):
    monkeypatch.setattr(spill, "_VALUES_AT_ONCE", 25)


def received(budget):
    """Seven clients, which reply in chunks out of order. One sends NaN."""
    clients, generator = list("abcdefg"), torch.Generator().manual_seed(0)
    round = Round(1, LIKE, clients, 7)
    overflow = Overflow(budget, Path.cwd())
    request = Request(Op.TRAIN, round, {client: {} for client in clients}, {"weights": Part(LIKE), "note": Part()})
    replies = {}
    for client in clients:
        weights = {name: (9 * torch.randn(like.shape, generator=generator)).to(like) for name, like in LIKE.items()}
        replies[client] = Reply({"weights": weights, "note": [client]}, 1)
    replies["c"].parts["weights"]["matrix"][0, 0] = torch.nan
    chunks = ({client: replies[client] for client in chunk} for chunk in ("gb", "fca", "ed"))
    tally = request.collect((request.aggregate(chunk) for chunk in chunks), 1, overflow)
    return Updates(request, tally), tally.spill is not None


@pytest.mark.parametrize("budget", [0, 200])
def test_updates_on_disk_are_those_in_memory(budget):
    (spilt, is_on_disk), (held, is_held_on_disk) = received(budget), received(1e6)
    assert (is_on_disk, is_held_on_disk, spilt.clients) == (True, False, list("abdefg"))
    torch.testing.assert_close(spilt.stacked(), held.stacked(), rtol=0, atol=0, allow_subclasses=True)
    torch.testing.assert_close(spilt.part("weights").each(), held.part("weights").each(), rtol=0, atol=0)
    assert spilt.part("note").each() == {client: [client] for client in "abdefg"}
    assert not list(Path.cwd().iterdir())


@pytest.mark.parametrize(
    "rule",
    [
        lambda stack: stack.median(dim=0).values,
        lambda stack: torch.median(stack, 0, keepdim=True).indices,
        lambda stack: stack.kthvalue(2, 0)[0],
        lambda stack: stack.double().quantile(0.3, dim=0),
        lambda stack: stack.amax(dim=0),
        lambda stack: stack.median(),
        lambda stack: stack.sort(dim=0).values[1:-1].sum(dim=0),
        lambda stack: stack.mul_(2).min(dim=0).values,
        lambda stack: by_columns(lambda columns: columns[0] - columns[-1], stack),
    ],
    ids=range(9),
)
def test_a_stack_on_disk_acts_as_any_tensor(rule):
    spilt, held = received(0)[0].stacked(), received(1e6)[0].stacked()
    for name in ("matrix", "scalar"):
        found = rule(spilt[name])
        assert type(found) is torch.Tensor and torch.equal(found, rule(held[name]))


def test_a_median_ranks_only_a_few_values_at_once(monkeypatch):
    stack, sizes, columns_of = received(0)[0].stacked()["matrix"], [], spill._columns_of
    monkeypatch.setattr(spill, "_columns_of", lambda stack: (sizes.append(c.shape) or c for c in columns_of(stack)))
    stack.median(dim=0)
    assert sizes == [(6, 4), (6, 4), (6, 4), (6, 3)]


@pytest.mark.parametrize("strategy", [f"{ROOT}/examples/median/median.py:Median", "trimmed-mean", "qfedavg"])
def test_the_budget_does_not_change_the_model(strategy):
    scenario = {"strategy": strategy, "data": "wine", "partition": {"clients": 6}, "rounds": 2, "runtime.chunk": 2}
    assert len({run(**scenario, **{"runtime.update_memory_mb": mb}).model_sha256 for mb in (0, 250)}) == 1
