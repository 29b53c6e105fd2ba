"""Robust centres of the rows of a float64 matrix, which has a row for each client."""

from torch import Tensor
from torch.nn.functional import normalize

_SMOOTHING = 1e-6
_MOST_STEPS = 200
_TINY = 1e-100
"""A shorter row keeps a length under 1, since its squares might be lost to rounding."""


def trimmed_mean(rows: Tensor, cut: int) -> Tensor:
    """Average each column without its `cut` smallest and `cut` largest values."""
    return rows.sort(dim=0).values[cut : len(rows) - cut].mean(dim=0)


def median(rows: Tensor) -> Tensor:
    """Take each column's median. For an even count it is the mean of the middle two."""
    return trimmed_mean(rows, (len(rows) - 1) // 2)


def krum_order(rows: Tensor, bad: int) -> Tensor:
    """The rows by their sum of squared distances to the n - bad - 2 nearest others, the least first.

    At least `bad` others count, so that each bad row is measured against a good one, down to n = 2 bad + 1.
    """
    return _krum_scores(_squared_distances(rows), bad).argsort(stable=True)


def bulyan(rows: Tensor, bad: int) -> Tensor:
    """Pick n - 2 bad rows one by one with Krum, then average each column's n - 4 bad values nearest its median."""
    distances = _squared_distances(rows)
    distances = distances.minimum(distances.T)  # the last picks often tie, and rounding must not decide them
    left, picked = list(range(len(rows))), []
    while len(left) > 2 * bad:
        picked.append(left.pop(int(_krum_scores(distances[left][:, left], bad).argmin())))
    values = rows[picked]
    nearest = (values - median(values)).abs().argsort(dim=0, stable=True)[: len(values) - 2 * bad]
    return values.gather(0, nearest).mean(dim=0)


def trusted_mean(rows: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the rows at the length of `root`, weighted by their trust; and that trust, max(0, cosine to `root`).

    The mean is zero if no row has any trust.
    """
    directions = normalize(rows, dim=1, eps=_TINY)
    trust = (directions @ normalize(root, dim=0, eps=_TINY)).relu()
    return root.norm() * normalize(trust, p=1, dim=0, eps=_TINY) @ directions, trust


def _squared_distances(rows: Tensor) -> Tensor:
    # From the median, so that what all the rows share does not swamp their differences in the products.
    centred = (rows - rows.median(dim=0).values).clamp(-1e140, 1e140)
    squares = centred.square().sum(dim=1)
    return (squares[:, None] + squares - 2 * centred @ centred.T).clamp(min=0).fill_diagonal_(0)


def _krum_scores(distances: Tensor, bad: int) -> Tensor:
    return distances.sort(dim=1).values[:, 1 : 1 + max(len(distances) - bad - 2, bad, 1)].sum(dim=1)


def geometric_median(rows: Tensor) -> Tensor:
    """The point with the least sum of distances to the rows, by Weiszfeld's iteration from the median."""
    centre = median(rows)
    radius = (rows - centre).norm(dim=1).median()
    for _ in range(_MOST_STEPS if radius else 0):
        closeness = 1 / (rows - centre).norm(dim=1).clamp(min=_SMOOTHING * radius)
        before, centre = centre, closeness @ rows / closeness.sum()
        if (centre - before).norm() < _SMOOTHING * radius / 2:  # less than a first step off a row that is no median
            break
    return centre
