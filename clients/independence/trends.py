"""A site's signed trends, which fedsim sets beside the paper's statistic and takes its effect size from.

A term is a column's ranks or, for categories, membership of one. A trend is the sum of the products of a term of x
and a term of y, each centred within its stratum. It means the same at every site, so the server can add it up.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import starmap

import numpy as np

from fedsim.clients.independence.moments import paired_blocks
from fedsim.clients.independence.sample import Floats, Indices, Sample, Variable, centre, mid_ranks

EFFECT_SUMS = 3
"""A trend's row starts with its weight, its variance over all shuffles, and the sum of its squared products."""
MOST_TRENDS = 100
"""The most trends in one test. Each takes a number in the reply for every shuffle."""
NO_VARIANCE = 1e-12
"""A variance below this is only rounding."""
_BEND, _WAVE = 3, 0.6
"""They give a term's square and its cubic each about 0.6 of the term's variance."""


def trend_names(*sides: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
    """x and y each give their columns' names, with any categories in the order of their codes."""
    x, y = ([term for column in side for term in _term_names(*column)] for side in sides)
    return [f"{a} and {b}" for a in x for b in y]


def count_trends(x: Iterable[int], y: Iterable[int], most: int = MOST_TRENDS) -> int:
    """The number of trends, given each column's number of categories. It is 0 if it would exceed `most`."""
    count = math.prod(sum(categories if categories > 2 else 1 for categories in side) for side in (x, y))
    return count if count <= most else 0


def _term_names(column: str, categories: Sequence[str]) -> list[str]:
    """The names of a column's terms. With two categories, only the second needs a term."""
    return [f"{column} = {each}" for each in (categories if len(categories) > 2 else categories[-1:])] or [column]


def _terms(variable: Variable, strata: Indices) -> Iterator[Floats]:
    for column, categories in zip(variable.values.T, variable.categories, strict=True):
        for values in [column == code for code in range(categories)] if categories > 2 else [column]:
            yield mid_ranks(values, strata)


def site_trends(sample: Sample, permutations: int, key: int) -> Floats:
    """A row for each trend, with its value in each pairing. The pairings are those of `site_moments` with this key.

    A last row has no sign, so that sites cannot cancel: it is the sum of the squares of the trends, and of those in
    which a term gives way to its square or its cubic.
    """
    total = reduce(np.add, starmap(_block_trends, paired_blocks(sample, permutations, key)))
    # All its digits would tell much of how a small site's ranks are paired, and an interval needs few.
    total[:, 2] = [float(f"{variance:.2g}") for variance in total[:, 2]]
    return total


def _block_trends(block: Sample, pairings: Iterable[Indices]) -> Floats:
    a, b = (centre(np.column_stack(list(_terms(side, block.strata))), block.strata) for side in (block.x, block.y))
    bent_a, bent_b = (np.hstack([terms, centre(_curves(terms), block.strata)]) for terms in (a, b))
    products = np.vstack([bent_a.take(batch, axis=0).mT @ bent_b for batch in pairings])
    trends = products[:, : a.shape[1], : b.shape[1]].reshape(len(products), -1).T
    squares = np.concatenate([np.zeros(EFFECT_SUMS), np.square(products).sum(axis=(1, 2))])
    return np.vstack([np.hstack([_effect_sums(a, b, block.strata), trends]), squares])


def _curves(terms: Floats) -> Floats:
    """Legendre's polynomials of degree 2 and 3, up to a constant, for centred ranks between -0.5 and 0.5."""
    return np.hstack([_BEND * terms**2, _WAVE * terms * (20 * terms**2 - 3)])


def _effect_sums(a: Floats, b: Floats, strata: Indices) -> Floats:
    """A trend over its weight is Spearman's correlation. `strata` is sorted."""
    sizes, aa, bb = np.bincount(strata), a * a, b * b
    in_a, in_b = (np.add.reduceat(squares, sizes.cumsum() - sizes) for squares in (aa, bb))
    weight = np.sqrt(np.outer(in_a.sum(axis=0), in_b.sum(axis=0)))
    shuffled = in_a.T @ (in_b / (sizes - 1)[:, None])
    paired = aa.T @ (bb * (sizes / (sizes - 1))[strata, None])  # its mean over the shuffles is `shuffled`
    return np.column_stack([weight.ravel(), shuffled.ravel(), paired.ravel()])
