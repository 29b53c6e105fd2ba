"""The loss-threshold test of membership (Yeom et al. 2018, arXiv:1709.01604), and what epsilon allows it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import SettingError
from fedsim.common.exhibits import Exhibit, Note
from fedsim.common.randomness import stream
from fedsim.core.client import Client, row_losses
from fedsim.core.round import Round
from fedsim.core.spec import MethodSpec
from fedsim.data.federated import Dataset
from fedsim.data.indices import Indices
from fedsim.tasks import SummedTask
from fedsim.transforms.budget import Accounted
from fedsim.transforms.client_level import ClientLevel
from fedsim.transforms.soundness import require_one_model
from fedsim.transforms.transform import BuiltIn

_FEWEST_PAIRS, _MOST_PAIRS = 20, 5000


class Audit(BuiltIn):
    name = "audit"

    def __init__(self, data: Dataset, client: Client, seed: int, privacy: Accounted | None) -> None:
        self._data, self._scorer, self._privacy = data, client, privacy
        self._members, self._others = _pairs(data, stream(seed, "audit"))
        self._finding = ""

    def check(self, spec: MethodSpec) -> None:
        require_one_model(spec, self._scorer.model, "privacy.audit")
        if len(self._members) < _FEWEST_PAIRS:
            raise SettingError(
                "privacy.audit", f"it needs {_FEWEST_PAIRS} test rows to compare with training rows. Raise data.test."
            )

    def conclude(self, round: Round) -> None:
        members, others = self._data.train.take(self._members), self._data.test.take(self._others)
        with _unsmoothed(self._scorer.model.task):
            losses = [row_losses(self._scorer, round.weights, rows) for rows in (members, others)]
        advantage, margin = measure_advantage(*losses)
        round.record(membership_advantage=advantage, membership_margin=margin)
        self._finding = (
            f"Membership audit: a threshold on the loss separates training rows from test rows with an advantage (true "
            f"minus false positive rate) of {advantage:z.3f} ± {margin:.3f}, on {len(members) // 2:,} rows of each."
        )
        if self._privacy and math.isfinite(epsilon := self._privacy.spent()):
            # To change one row of a client is to remove that client and add another.
            steps = 2 if isinstance(self._privacy, ClientLevel) else 1
            round.record(
                membership_bound=(bound := advantage_bound(epsilon, self._privacy.mechanism.accountant.delta, steps))
            )
            self._finding += f" Epsilon allows any test at most {bound:.3f}."
            if advantage - margin > bound:
                self._finding += (
                    " The test beats that: the test rows are unlike the training rows, or epsilon is wrong."
                )
        self._finding += " A low advantage proves nothing, because stronger tests exist."

    def report(self, round: Round) -> Sequence[Exhibit]:
        return [Note(self._finding)]


@contextmanager
def _unsmoothed(task: SummedTask) -> Iterator[None]:
    """Remove label smoothing, which raises the loss of the most confident rows and would hide them from the test."""
    smoothing, task.label_smoothing = task.label_smoothing, 0.0
    try:
        yield
    finally:
        task.label_smoothing = smoothing


def _pairs(data: Dataset, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Training and test rows with the same mix of labels, which would otherwise give them away."""
    train, test = (rows.held.y.numpy() if data.classes else np.zeros(len(rows)) for rows in (data.train, data.test))
    found = [np.empty((0, 2), np.int64)]
    for label in np.unique(test):
        splits = [rng.permutation(np.flatnonzero(labels == label)) for labels in (train, test)]
        found.append(np.column_stack([split[: min(map(len, splits))] for split in splits]))
    members, others = rng.permutation(np.concatenate(found))[:_MOST_PAIRS].T
    return members.copy(), others.copy()


Floats = NDArray[np.float64]


def measure_advantage(members: Floats, others: Floats) -> tuple[float, float]:
    """Return the true minus the false positive rate, and half the width of its 95% interval.

    Both arrays hold the same number of losses. The threshold is chosen on half of the rows and tested on the other
    half, so the choice does not inflate the result.
    """
    candidates = np.concatenate([members[::2], others[::2]])
    below = [np.searchsorted(np.sort(losses[::2]), candidates, side="right") for losses in (members, others)]
    threshold, tried = candidates[np.argmax(below[0] - below[1])], len(members[1::2])
    called = np.array([np.count_nonzero(losses[1::2] <= threshold) for losses in (members, others)])
    smoothed = (called + 1) / (tried + 2)  # so that a rate of 0 or 1 still has a width
    return float(called[0] - called[1]) / tried, 1.96 * math.sqrt(smoothed @ (1 - smoothed) / (tried + 2))


def advantage_bound(epsilon: float, delta: float, steps: int = 1) -> float:
    """The highest advantage that DP allows between data sets that are so many additions or removals apart."""
    if epsilon * steps > 50:
        return 1.0
    ratio, slack = math.exp(epsilon * steps), delta * sum(math.exp(epsilon * step) for step in range(steps))
    return min((ratio - 1 + 2 * slack) / (ratio + 1), 1.0)
