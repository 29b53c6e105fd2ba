"""Robust centres of the rows of a float64 matrix, which has a row for each client."""

from torch import Tensor

_SMOOTHING = 1e-6
_MOST_STEPS = 200


def trimmed_mean(rows: Tensor, cut: int) -> Tensor:
    """Of each column, without its `cut` least and `cut` greatest values."""
    return rows.sort(dim=0).values[cut : len(rows) - cut].mean(dim=0)


def median(rows: Tensor) -> Tensor:
    """Of each column. For an even count it is the mean of the middle two."""
    return trimmed_mean(rows, (len(rows) - 1) // 2)


def krum_order(rows: Tensor, bad: int) -> Tensor:
    """The rows by their sum of squared distances to the n - bad - 2 nearest others, the least first.

    At least `bad` others count, so that each bad row is measured against a good one, down to n = 2 bad + 1.
    """
    # From the median, so that what all the rows share does not swamp their differences in the products.
    centred = (rows - rows.median(dim=0).values).clamp(-1e140, 1e140)
    squares = centred.square().sum(dim=1)
    distances = (squares[:, None] + squares - 2 * centred @ centred.T).clamp(min=0).fill_diagonal_(0)
    nearest = distances.sort(dim=1).values[:, 1 : 1 + max(len(rows) - bad - 2, bad, 1)]
    return nearest.sum(dim=1).argsort(stable=True)


def geometric_median(rows: Tensor) -> Tensor:
    """The point with the least sum of distances to the rows, by Weiszfeld's iteration from the median."""
    centre = median(rows)
    spread = (rows - centre).norm(dim=1).median()
    for _ in range(_MOST_STEPS if spread else 0):
        closeness = 1 / (rows - centre).norm(dim=1).clamp(min=_SMOOTHING * spread)
        before, centre = centre, closeness @ rows / closeness.sum()
        if (centre - before).norm() < _SMOOTHING * spread / 2:  # less than a first step off a row that is no median
            break
    return centre
