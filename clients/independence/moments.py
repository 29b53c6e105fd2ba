"""FedIT's summary of a site (Ren et al. 2026): copula, features, top canonical pair, second copula, moments.

The moments are one vector: n, the sums of u, v, u^2 and v^2, which no shuffle changes, and then the sum of uv for
the rows as they are and for each shuffle.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from fedsim.clients.independence.sample import Floats, Indices, Sample, Variable, centre, indicators, mid_ranks
from fedsim.toolkit.randomness import stream

Basis = Literal["sine", "cosine"]

SHARED_MOMENTS = 5
TESTED, SELECTING = "tested", "selecting"
"""The two parts of a site's rows, each with its own draws."""
_SINES, _COSINES = 20, 8
_SMALLEST_SINGULAR_VALUE = 1e-7
_ROWS_PER_DIRECTION = 5
_ROWS_FOR_OWN_FIT = 50
_ROWS_AT_ONCE = 2**15
"""What is worked on together stays in the processor's cache."""
_TIE = 1e-9
"""Statistics this close are equal, so that the order in which sites are added cannot change a p-value."""


def correlation(moments: Floats) -> Floats:
    """The statistic T of each pairing, from moments along the last axis that may be summed over sites."""
    n, u, v, uu, vv = (moments[..., [place]] for place in range(SHARED_MOMENTS))
    return np.asarray((n * moments[..., SHARED_MOMENTS:] - u * v) / np.sqrt((n * uu - u * u) * (n * vv - v * v)))


def permutation_p(statistics: Floats) -> float:
    """The observed statistic comes first, and counts among those that are at least as large."""
    return int(np.count_nonzero(statistics >= statistics[0] - _TIE)) / len(statistics)


def site_moments(
    sample: Sample, permutations: int, basis: Basis, key: int, part: str = TESTED, secret: int | None = None
) -> Floats:
    """The shuffles follow `secret`, if there is one. All other draws follow `key`."""
    total = np.zeros(SHARED_MOMENTS + permutations + 1)
    for number, block in enumerate(_blocks(sample)):
        shuffler = None if secret is None else stream(secret, part, round=number)
        total += _moments(block, permutations, basis, stream(key, part, round=number), shuffler)
    return total


def _blocks(sample: Sample) -> Iterator[Sample]:
    """A large stratum gets its own fit, as a site does, so that opposite signs do not cancel. The small share one."""
    sizes = np.bincount(sample.strata)
    if len(sizes) == 1:
        yield sample
        return
    blocks = np.where(sizes[sample.strata] >= _ROWS_FOR_OWN_FIT, sample.strata, -1)
    order = np.argsort(blocks, kind="stable")
    yield from map(sample.take, np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1))


def _moments(
    sample: Sample, permutations: int, basis: Basis, rng: np.random.Generator, shuffler: np.random.Generator | None
) -> Floats:
    # x and y each get a random order of their own within the strata. It breaks their ties, and leaves no trace of
    # the file's order: under the null, the true pairing is then just one more uniform shuffle.
    n, strata = len(sample), np.sort(sample.strata)
    x_rows, y_rows = (np.lexsort((rng.random(n), sample.strata)) for _ in "xy")
    keyed = np.random.default_rng(rng.integers(2**63))  # always drawn, so that the statistic is the same either way
    p = directions(features(sample.x.take(x_rows), strata, basis, rng))
    q = directions(features(sample.y.take(y_rows), strata, basis, rng))
    observed = np.argsort(x_rows)[y_rows]
    shuffles = _shuffles(strata, permutations, shuffler or keyed)
    products = rank_products(p, q, itertools.chain([observed[None]], shuffles))
    total, squares = (n + 1) / 2, (n + 1) * (2 * n + 1) / (6 * n)
    return np.concatenate([[n, total, total, squares, squares], *products])


def features(variable: Variable, strata: Indices, basis: Basis, rng: np.random.Generator) -> Floats:
    """Centred functions of the quantities' ranks, beside an indicator for each category."""
    columns = list(zip(variable.values.T, variable.categories, strict=True))
    ranks = [mid_ranks(column, strata) for column, categories in columns if not categories]
    parts = [indicators(column) for column, categories in columns if categories]
    if ranks and basis == "sine":
        projection = rng.normal(size=(len(ranks) + 1, _SINES)) / 6 / (len(ranks) + 1)
        angles = np.column_stack([*ranks, np.ones(len(strata))]) @ projection
        parts.append(np.sin(angles, out=angles))
    elif ranks:
        frequencies = np.pi * np.arange(1, min(_COSINES, _most_directions(len(strata))) + 1)
        parts += [np.cos(np.outer(column, frequencies)) for column in ranks]
    return centre(parts[0] if len(parts) == 1 else np.hstack(parts), strata)


def directions(features: Floats) -> Floats:
    """The leading left singular vectors. They are found from triangular factors, which needs no copy of the rows."""
    pieces = np.split(features, range(_ROWS_AT_ONCE, len(features), _ROWS_AT_ONCE))
    _, values, right = np.linalg.svd(np.vstack([np.linalg.qr(piece, "r") for piece in pieces]), full_matrices=False)
    kept = min(int(np.count_nonzero(values > _SMALLEST_SINGULAR_VALUE * values[0])), _most_directions(len(features)))
    return np.asarray(features @ (right[:kept].T / values[:kept]))


def _most_directions(rows: int) -> int:
    return max(rows // _ROWS_PER_DIRECTION, 1)


def _shuffles(strata: Indices, count: int, rng: np.random.Generator) -> Iterator[Indices]:
    """Batches of permutations that keep each row in its stratum. `strata` is sorted. Each replaces the last."""
    keys, places = np.empty((_batch_size(len(strata)), len(strata))), np.arange(len(strata))
    for start in range(0, count, len(keys)):
        drawn = rng.random(out=keys[: count - start])
        yield np.argsort(drawn + strata) if strata[-1] else _order(drawn, places)


def _batch_size(rows: int) -> int:
    return max(_ROWS_AT_ONCE // rows, 1)


def rank_products(p: Floats, q: Floats, batches: Iterable[Indices]) -> Iterator[Floats]:
    """The sum of uv for each pairing, which gives the row of `p` that goes with each row of `q`.

    The canonical pair is fitted again for every pairing: it overfits, and must do so under the null as well.
    """
    n, batch = len(p), _batch_size(len(p))
    places, ranks = np.arange(n), np.arange(1, n + 1, dtype=np.int32)
    pieces = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, n, _ROWS_AT_ONCE)]
    # Made once: fresh memory for each pairing would cost a large site as much as the arithmetic.
    all_scores, all_u, all_paired = np.empty((batch, n)), np.empty((batch, n), np.int32), np.empty((batch, n), np.int32)
    for pairings in batches:
        scores, u, paired = (array[: len(pairings)] for array in (all_scores, all_u, all_paired))
        crossed = sum(p.take(pairings[:, rows], axis=0).mT @ q[rows] for rows in pieces)
        left, _, right = np.linalg.svd(crossed, full_matrices=False)
        starts = n * np.arange(len(pairings))[:, None]
        by_u = _order(np.matmul(left[:, :, 0], p.T, out=scores), places)
        for rows in pieces:
            u.reshape(-1)[by_u[:, rows] + starts] = ranks[rows]
        for rows in pieces:
            paired[:, rows] = u.take(pairings[:, rows] + starts)
        by_v = _order(np.matmul(right[:, 0], q.T, out=scores), places)
        sums = [paired.take(by_v[:, rows] + starts) @ ranks[rows].astype(np.float64) for rows in pieces]
        yield np.sum(sums, axis=0) / n**2


def _order(scores: Floats, places: Indices) -> Indices:
    """An argsort along the rows, in the memory of `scores`. `places` counts from 0.

    Each score's last bits are replaced by its place, because numpy sorts values several times as fast as places.
    """
    bits, mask = scores.view(np.int64), (1 << len(places).bit_length()) - 1
    bits &= ~mask
    bits |= places
    scores.sort()
    bits &= mask
    return bits
