import numpy as np
import pytest
import torch

from fedsim.data.federated import Rows
from fedsim.training import minibatches
from fedsim.training.minibatches import NO_ROW, gathered


@pytest.mark.parametrize("at_once", [0, 2, 100])
def test_batches_are_their_own_copies_however_many_are_gathered_at_once(at_once, monkeypatch):
    rows = Rows(10 * torch.arange(3.0)[:, None], torch.arange(3))
    monkeypatch.setattr(minibatches, "_GATHERED_BYTES", at_once * 2 * (4 + 8))
    found = list(gathered(rows, np.array([[2, 0], [1, NO_ROW], [1, 2]])))
    assert [batch.y.tolist() for batch in found] == [[2, 0], [1], [1, 2]]
    assert [batch.x[:, 0].tolist() for batch in found] == [[20, 0], [10], [10, 20]]
    assert [batch.x.untyped_storage().nbytes() for batch in found] == [8, 4, 8]
