"""Choosing safe examples that lie near the fine-tuning data and far from each other."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

_ROWS_AT_ONCE = 1024


class Picks(NamedTuple):
    places: list[int]
    """The indices of the chosen examples in the pool, in the order of choice."""
    gains: list[float]
    """The factor by which each pick grew the kernel's determinant."""


def centred(pool: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the pool's mean from both sets of embeddings.

    A language model's states share one large direction, so raw cosines are all near 1. A mean over both sets would put
    every candidate opposite a task that is unlike the pool.

    Args:
        pool: The embeddings of the candidate safe examples, one per row.
        task: The embeddings of the fine-tuning rows.

    Returns:
        The centred pool and task.
    """
    mean = pool.double().mean(dim=0)
    return pool - mean, task - mean


def relevance(pool: Tensor, task: Tensor) -> Tensor:
    """How similar each candidate is to the fine-tuning data.

    Args:
        pool: The embeddings of the candidate safe examples, one per row.
        task: The embeddings of the fine-tuning rows.

    Returns:
        Each candidate's highest cosine to a task embedding, clipped at 0 and scaled to a maximum of 1.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.spard import relevance
        >>> relevance(torch.eye(2), torch.tensor([[4.0, 3.0]])).round(decimals=2).tolist()
        [1.0, 0.75]
    """
    pool, task = normalize(pool.double(), dim=1), normalize(task.double(), dim=1)
    best = torch.stack([(pool @ part.T).amax(dim=1) for part in task.split(_ROWS_AT_ONCE)]).amax(dim=0).clamp(min=0)
    return best / best.max() if best.any() else torch.ones_like(best)


def select_diverse(pool: Tensor, quality: Tensor, count: int, beta: float = 4.0, jitter: float = 1e-6) -> Picks:
    """Choose examples that are both relevant and unlike each other.

    It greedily maximises the determinant of the kernel `(q_i q_j)^beta cos(i, j)`, without building the whole kernel. A
    tie goes to the first example.

    Args:
        pool: The embeddings of the candidates, one per row.
        quality: Each candidate's q, such as its `relevance`.
        count: How many to choose.
        beta: The weight of quality against diversity.
        jitter: What is added to the kernel's diagonal.

    Returns:
        The chosen indices as `places`, and each choice's factor of the determinant as `gains`.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.spard import select_diverse
        >>> select_diverse(torch.tensor([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]), torch.ones(3), 2).places
        [0, 2]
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
