"""A test of membership on the final model, beside the most that its epsilon allows."""

import math
from collections.abc import Sequence

import numpy as np

from fedsim.addons.addon import Addon
from fedsim.addons.budget import Accounted
from fedsim.addons.client_level import ClientLevel
from fedsim.base.client import Client
from fedsim.base.scoring import row_losses
from fedsim.base.strategy import Strategy
from fedsim.data.rows import Dataset, Indices
from fedsim.errors import SettingError
from fedsim.exchange.queries import Ask
from fedsim.exchange.round import Round
from fedsim.exhibits import Exhibit, Note
from fedsim.privacy.membership import advantage_bound, measure_advantage
from fedsim.randomness import stream

_FEWEST_PAIRS, _MOST_PAIRS = 20, 5000


class Audit(Addon):
    def __init__(self, base: Strategy, data: Dataset, client: Client, seed: int, privacy: Accounted | None) -> None:
        super().__init__(base)
        self._data, self._scorer, self._privacy = data, client, privacy
        self._members, self._others = _pairs(data, stream(seed, "audit"))
        if len(self._members) < _FEWEST_PAIRS:
            raise SettingError(
                "privacy.audit", f"it needs {_FEWEST_PAIRS} test rows to set against training rows. Raise data.test."
            )
        self._finding = ""

    def conclude(self, round: Round, ask: Ask) -> None:
        super().conclude(round, ask)
        members, others = self._data.train.take(self._members), self._data.test.take(self._others)
        advantage, margin = measure_advantage(
            *(row_losses(self._scorer, round.weights, rows) for rows in (members, others))
        )
        round.record(membership_advantage=advantage, membership_margin=margin)
        self._finding = (
            f"Membership audit: a threshold on the loss tells training rows from test rows with an advantage (true "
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
        self._finding += " A low figure proves nothing, because stronger tests exist."

    def report(self, round: Round) -> Sequence[Exhibit]:
        return [*super().report(round), Note(self._finding)]


def _pairs(data: Dataset, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Training and test rows with the same mix of labels, which would otherwise give them away."""
    train, test = (rows.y.numpy() if data.classes else np.zeros(len(rows)) for rows in (data.train, data.test))
    found = [np.empty((0, 2), np.int64)]
    for label in np.unique(test):
        sides = [rng.permutation(np.flatnonzero(labels == label)) for labels in (train, test)]
        found.append(np.column_stack([side[: min(map(len, sides))] for side in sides]))
    members, others = rng.permutation(np.concatenate(found))[:_MOST_PAIRS].T
    return members.copy(), others.copy()
