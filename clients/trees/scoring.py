"""Scoring the same rows after each few rounds, at the cost of only the new trees."""

from hashlib import sha256

import torch
from torch import Tensor

from fedsim import Weights
from fedsim.clients.trees.ensemble import Ensemble


class RunningScores:
    """Caches the ensemble's margins, so that each evaluation costs only the trees added since the last."""

    def __init__(self) -> None:
        self._weights: Weights = {}
        self._has_grown = False
        self._margins: dict[bytes, tuple[int, Tensor]] = {}
        """By a digest of some rows: a number of rounds, and the sum of their leaves."""

    def margins(self, model: Ensemble, weights: Weights, x: Tensor) -> Tensor:
        self._follow(weights)
        if not self._has_grown:  # one model's predictions for a long file are not worth keeping
            return model.sum_of_leaves(weights, x)
        key = sha256(x.contiguous().numpy().data).digest()
        rounds, earlier = self._margins.get(key, (0, 0))
        margins = model.sum_of_leaves(weights, x, rounds) + earlier
        self._margins[key] = len(weights["roots"]), margins
        return margins

    def _follow(self, weights: Weights) -> None:
        known = self._weights
        if weights is known:
            return
        if known and all(torch.equal(weights[name][: len(old)], old) for name, old in known.items()):
            self._has_grown |= len(weights["roots"]) > len(known["roots"])
        else:
            self._margins, self._has_grown = {}, False
        self._weights = weights
