"""What a site works out for the tests that FedIT is measured against."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedsim.clients.independence.moments import Basis, correlation, permutation_p, site_moments
from fedsim.clients.independence.sample import Floats, Indices, Sample, Variable, centre, indicators, mid_ranks
from fedsim.toolkit.randomness import stream

_ROWS_FOR_BANDWIDTH = 500


def fisher_term(sample: Sample, permutations: int, basis: Basis, key: int) -> Floats:
    """-2 ln p of the site's own test."""
    moments = site_moments(sample, permutations, basis, key)
    return np.array([-2 * np.log(permutation_p(correlation(moments)))])


def kernel_products(sample: Sample, features: int, draw: int = 0) -> Floats:
    """FUIT's summary: a count of rows, then C_xx, C_xy and C_yy, flattened.

    All sites need the same `draw` of the features. Runs share one too, so that no p-value turns on the seed.
    """
    some = stream(draw, "bandwidth").permutation(len(sample))[:_ROWS_FOR_BANDWIDTH]
    x, y = (
        centre(_fourier_features(variable, features, some, stream(draw, name)), sample.strata)
        for name, variable in (("x", sample.x), ("y", sample.y))
    )
    rows = len(sample) - sample.strata.max()  # centring a further stratum uses up a row
    return np.concatenate([[rows], *(product.ravel() for product in (x.T @ x, x.T @ y, y.T @ y))])


def _fourier_features(variable: Variable, features: int, some: Indices, rng: np.random.Generator) -> Floats:
    """A category stands for its indicator vector. The bandwidth follows from the distances between `some` rows."""
    first, second = (some[indices] for indices in np.triu_indices(len(some), 1))
    angles, squares = np.zeros((len(variable.values), features // 2)), np.zeros(len(first))
    for column, categories in zip(variable.values.T, variable.categories, strict=True):
        frequencies = rng.normal(size=(categories or 1, features // 2))
        angles += frequencies[column.astype(np.int64)] if categories else column[:, None] * frequencies
        gaps = column[first] - column[second]
        squares += 2 * (gaps != 0) if categories else gaps**2
    angles /= np.sqrt(np.median(squares[squares > 0]) / 2) if squares.any() else 1
    return np.asarray(np.sqrt(2 / features) * np.hstack([np.cos(angles), np.sin(angles)]))


class Spearman(NamedTuple):
    correlation: float
    p_value: float


def pooled_spearman(sample: Sample) -> Spearman:
    """Spearman's test on rows from all sites together.

    Ours: with several columns or categories, the strongest pair counts, with Bonferroni's correction; with strata,
    the ranks are taken within each.
    """
    x, y, pairs = _strongest_ranks(sample)
    return _partial(x, y, sample.strata, pairs)


def spearman_within(sample: Sample, sites: Indices) -> Spearman:
    """What is left of `pooled_spearman` once each site's mean ranks are taken away. `sites` numbers each row's site."""
    x, y, pairs = _strongest_ranks(sample)
    return _partial(x, y, np.unique(sites * len(sample) + sample.strata, return_inverse=True)[1], pairs)


def _strongest_ranks(sample: Sample) -> tuple[Floats, Floats, int]:
    """A column of x and one of y, and how many pairs they were chosen from."""
    x, y = (centre(np.hstack(list(_ranks(side, sample.strata))), sample.strata) for side in (sample.x, sample.y))
    strengths = np.abs(_correlations(x, y))
    i, j = np.unravel_index(strengths.argmax(), strengths.shape)
    return x[:, [i]], y[:, [j]], strengths.size


def _correlations(x: Floats, y: Floats) -> Floats:
    """Of centred columns. One that is constant but for rounding has none."""
    scales = np.outer(*(np.sqrt(np.einsum("ij,ij->j", side, side)) for side in (x, y)))
    return np.asarray(np.divide(x.T @ y, scales, out=np.zeros_like(scales), where=scales > 1e-9).clip(-1, 1))


def _partial(x: Floats, y: Floats, groups: Indices, pairs: int) -> Spearman:
    from scipy.special import stdtr

    r, freedom = _correlations(centre(x, groups), centre(y, groups))[0, 0], max(len(x) - 2 - groups.max(), 1)
    with np.errstate(divide="ignore"):
        p_value = 2 * stdtr(freedom, -abs(r) * np.sqrt(freedom / (1 - r * r)))
    return Spearman(float(r), min(float(p_value) * pairs, 1.0))


def _ranks(variable: Variable, strata: Indices) -> Iterator[Floats]:
    for column, categories in zip(variable.values.T, variable.categories, strict=True):
        yield indicators(column) if categories > 2 else mid_ranks(column, strata)[:, None]
