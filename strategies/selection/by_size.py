"""Sampling by size: Li et al. 2020 (arXiv:1812.06127), Algorithm 1."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedsim import Part, Round, Updates, Weights
from fedsim.strategies.selection.uniform import Uniform


def draw_by_size(round: Round, count: int) -> NDArray[np.int64]:
    """Places in `round.clients`, drawn without replacement."""
    assert round.rows is not None
    rows = round.rows[round.available]
    return round.rng("select").choice(round.available, min(count, len(rows)), replace=False, p=rows / rows.sum())


class BySize(Uniform):
    """A client's size has counted once it is drawn, so the means over replies are plain ones."""

    def select(self, round: Round) -> Sequence[str]:
        return round.named(draw_by_size(round, round.clients_per_round))

    def expects(self, round: Round) -> dict[str, Part]:
        return {name: replace(part, weighted=False) for name, part in super().expects(round).items()}

    def aggregate(self, updates: Updates) -> Weights | None:
        updates.examples = [1] * len(updates)  # for a strategy that weights the replies itself
        return super().aggregate(updates)
