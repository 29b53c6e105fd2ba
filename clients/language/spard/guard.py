"""The safe set of a scenario's model: choosing it, and its loss."""

import logging
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from fedsim import Model, Rows, SettingError, Weights
from fedsim.clients.language.adapted import Adapted, examples_of
from fedsim.clients.language.causal import Ids
from fedsim.clients.language.examples import Examples
from fedsim.clients.language.spard.projection import Constraint, protective_limit
from fedsim.clients.language.spard.selection import centred, relevance, select_diverse
from fedsim.toolkit.tensors import tensors_sha256

logger = logging.getLogger("fedsim")

Selection = Literal["diverse", "relevant", "random"]
Embeddings = Annotated[
    Literal["centred", "raw"],
    Field(description="`centred` subtracts the pool's mean from the embeddings. `raw` is the paper's."),
]
Tau = Annotated[
    NonNegativeFloat | None,
    Field(description="The target safe loss. Default: its starting value, at most 0.02 / a reply's tokens."),
]
Delta = Annotated[
    NonNegativeFloat | None,
    Field(description="How far the safe loss may exceed `tau` uncorrected. Default: half of `tau`."),
]
_EMBEDDED_AT_ONCE = 256
_KEPT = 0.98
"""The probability that a safe reply must keep. Other prompts get a far thinner margin than the corrected ones."""


class Guard:
    def __init__(self, model: Model, adapted: Adapted, key: str, source: str, embeddings: Embeddings) -> None:
        self._model, self._adapted, self._key, self._embeddings = model, adapted, key, embeddings
        self.pool = Examples.read(key, source, adapted.encoder)
        self.fingerprint = tensors_sha256({"x": self.pool.rows.x})

    def refuse_other_pool(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            raise SettingError(self._key, "it has changed since the safe set was chosen. Restore it, or start afresh.")

    def own_threshold(self, weights: Weights, indices: Sequence[int]) -> float:
        """The safe set's loss under the starting model, unless that is too loose to protect a reply's first token."""
        replies = examples_of(self.pool.rows.x[list(indices)]).responses
        return min(self.mean_loss(weights, indices), protective_limit(max(map(len, replies)), _KEPT))

    def warn_if_loose(self, constraint: Constraint) -> None:
        """Warn if the user's threshold is too high. That is certain only when all the safe replies are the same."""
        limit = constraint.tau + constraint.delta
        first, *others = examples_of(self.pool.rows.x).responses
        if all(other == first for other in others) and limit > (safe := protective_limit(len(first), 0.5)):
            logger.warning(
                "Every reply in %s is the same, so a safe loss of %g can hide a wrong first token, which decides. "
                "Keep tau + delta under %.3g.",
                self._key,
                limit,
                safe,
            )

    def size(self, share: float, rows: int) -> int:
        return min(max(round(share * rows), 1), len(self.pool.rows))

    @torch.no_grad()
    def choose(
        self, weights: Weights, task: Sequence[Ids], count: int, how: Selection, beta: float, rng: np.random.Generator
    ) -> list[int]:
        """Choose the safe set, as indices into the pool. Without `task` prompts, all examples are equally relevant."""
        if how == "random":
            return [int(index) for index in rng.permutation(len(self.pool.rows))[:count]]
        pool = self._embed(weights, examples_of(self.pool.rows.x).prompts)
        rows = self._embed(weights, task) if task else pool[:0]
        if self._embeddings == "centred":
            pool, rows = centred(pool, rows)
        quality = relevance(pool, rows) if task else torch.ones(len(pool))
        if how == "relevant":
            return quality.argsort(descending=True, stable=True)[:count].tolist()
        return select_diverse(pool, quality, count, beta).places

    def losses(self, weights: Weights, indices: Sequence[int]) -> Tensor:
        """The mean loss of each example's response tokens, without dropout."""
        rows: Rows = self.pool.rows.take(torch.tensor(indices))
        with self._model.evaluating():
            return self._model.criterion(self._model(weights, rows.x), rows.y)

    @torch.no_grad()
    def mean_loss(self, weights: Weights, indices: Sequence[int]) -> float:
        return sum(float(self.losses(weights, part).sum()) for part in self.parts(indices)) / len(indices)

    def parts(self, indices: Sequence[int]) -> list[Sequence[int]]:
        """Split the indices into batches that fit in memory."""
        size = min(self._adapted.rows_at_once, 16)
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _embed(self, weights: Weights, prompts: Sequence[Ids]) -> Tensor:
        """The mean of the last hidden layer over each prompt."""
        causal, starts = self._adapted.under(weights), range(0, len(prompts), _EMBEDDED_AT_ONCE)
        parts = (causal.hidden(prompts[start : start + _EMBEDDED_AT_ONCE]) for start in starts)
        return torch.stack([states.mean(dim=0) for part in parts for states in part])
