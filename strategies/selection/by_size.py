"""Sampling by size: Li et al. 2020 (arXiv:1812.06127), Algorithm 1."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedsim import Part, Round, Updates, Weights
from fedsim.strategies.selection.uniform import Uniform


def draw_by_size(round: Round, count: int) -> NDArray[np.int64]:
    """Draw indices into `round.clients` in proportion to the clients' rows, without replacement."""
    assert round.rows is not None
    rows = round.rows[round.available]
    return round.rng("select").choice(round.available, min(count, len(rows)), replace=False, p=rows / rows.sum())


class BySize(Uniform):
    """Samples clients in proportion to their rows. Size has then been counted, so replies are averaged unweighted."""

    def select(self, round: Round) -> Sequence[str]:
        return round.named(draw_by_size(round, round.clients_per_round))

    def expects(self, round: Round) -> dict[str, Part]:
        return {name: replace(part, weighted=False) for name, part in super().expects(round).items()}

    def aggregate(self, updates: Updates) -> Weights | None:
        updates.examples = [1] * len(updates)  # for a strategy that weights the replies itself
        return super().aggregate(updates)
