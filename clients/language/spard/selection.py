"""Choosing safe examples that lie near the fine-tuning data and far from each other."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

_ROWS_AT_ONCE = 1024


class Picks(NamedTuple):
    places: list[int]
    gains: list[float]
    """The factor by which each pick grew the kernel's determinant."""


def centred(pool: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
    """Both less the pool's mean. A language model's states share one large direction, so raw cosines are all near 1.

    The mean is not over both, since that would put every candidate opposite a task that is unlike the pool.
    """
    mean = pool.double().mean(dim=0)
    return pool - mean, task - mean


def relevance(pool: Tensor, task: Tensor) -> Tensor:
    """Each pool embedding's highest cosine to a task embedding, at least 0 and scaled to a maximum of 1."""
    pool, task = normalize(pool.double(), dim=1), normalize(task.double(), dim=1)
    best = torch.stack([(pool @ part.T).amax(dim=1) for part in task.split(_ROWS_AT_ONCE)]).amax(dim=0).clamp(min=0)
    return best / best.max() if best.any() else torch.ones_like(best)


def select_diverse(pool: Tensor, quality: Tensor, count: int, beta: float = 4.0, jitter: float = 1e-6) -> Picks:
    """Greedily maximise the determinant of (q_i q_j)^beta cos(i, j), with `jitter` on its diagonal.

    The Cholesky factor grows by a row for each pick, so the whole kernel is never held. A tie goes to the first.
    """
    if not 0 <= count <= len(pool):
        raise ValueError(f"{count} examples were asked for, but the pool has {len(pool)}")
    weights = quality.double() ** beta
    scaled = normalize(pool.double(), dim=1) * weights[:, None]
    gains, factor, picks = weights.square() + jitter, scaled.new_zeros(count, len(pool)), Picks([], [])
    for number in range(count):
        best = int(gains.argmax())
        picks.places.append(best)
        picks.gains.append(gain := max(float(gains[best]), 0.0))
        if gain:
            factor[number] = (scaled @ scaled[best] - factor[:number, best] @ factor[:number]) / gain**0.5
        gains = gains - factor[number].square()
        gains[best] = -torch.inf
    return picks
