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
_SINES, _COSINES = 20, 8
_SMALLEST_SINGULAR_VALUE = 1e-7
_ROWS_PER_DIRECTION = 5
_ROWS_FOR_OWN_FIT = 50
_ROWS_AT_ONCE = 2**15
"""What is worked on together stays in the processor's cache."""
_TIE = 1e-9
"""Statistics this close are equal, so that the order in which sites are added cannot change a p-value."""
_SCORE_TIE = 1e-7
"""Canonical scores this close, in standard deviations, differ only by rounding."""


def correlation(moments: Floats) -> Floats:
    """The statistic T of each pairing, from moments along the last axis that may be summed over sites."""
    n, u, v, uu, vv = (moments[..., [index]] for index in range(SHARED_MOMENTS))
    return np.asarray((n * moments[..., SHARED_MOMENTS:] - u * v) / np.sqrt((n * uu - u * u) * (n * vv - v * v)))


def permutation_p(statistics: Floats) -> float:
    """The permutation p-value. The observed statistic comes first, and counts as one of the shuffles."""
    return int(np.count_nonzero(statistics >= statistics[0] - _TIE)) / len(statistics)


def site_moments(sample: Sample, permutations: int, basis: Basis, key: int) -> Floats:
    """The moments of each pairing. `key` seeds only the shuffles, so the observed moments do not depend on it."""
    total = np.zeros(SHARED_MOMENTS + permutations + 1)
    for block, pairings in paired_blocks(sample, permutations, key):
        p, q = (directions(features(side, block.strata, basis)) for side in (block.x, block.y))
        # The squares are those of ranks without ties, so T is its mean over all the ways of breaking any.
        n = len(block)
        ranks, squares = (n + 1) / 2, (n + 1) * (2 * n + 1) / (6 * n)
        total += np.concatenate([[n, ranks, ranks, squares, squares], *rank_products(p, q, pairings)])
    return total


def paired_blocks(sample: Sample, permutations: int, key: int) -> Iterator[tuple[Sample, Iterator[Indices]]]:
    """Each block of rows, with batches of its pairings: first the rows as they are, and then the shuffles."""
    for number, block in enumerate(_blocks(sample)):
        shuffles = _shuffles(block.strata, permutations, stream(key, "shuffles", round=number))
        yield block, itertools.chain([np.arange(len(block))[None]], shuffles)


def _blocks(sample: Sample) -> Iterator[Sample]:
    """A large stratum gets its own fit, as a site does, so that opposite signs do not cancel. Small ones share one."""
    sizes = np.bincount(sample.strata)
    if len(sizes) == 1:
        yield sample
        return
    blocks = np.where(sizes[sample.strata] >= _ROWS_FOR_OWN_FIT, sample.strata, -1)
    order = np.lexsort((sample.strata, blocks))
    yield from map(sample.take, np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1))


def features(variable: Variable, strata: Indices, basis: Basis) -> Floats:
    """Centred functions of the quantities' ranks, beside an indicator for each category."""
    columns = list(zip(variable.values.T, variable.categories, strict=True))
    ranks = [mid_ranks(column, strata) for column, categories in columns if not categories]
    parts = [indicators(column) for column, categories in columns if categories]
    if ranks and basis == "sine":
        # One draw serves all runs. Any draw spans nearly the same low powers, but a new one would move a p-value.
        projection = stream(0, "sines").normal(size=(len(ranks) + 1, _SINES)) / 6 / (len(ranks) + 1)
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
    # Equal values, as of equally common categories, stay together: the order of the rows would choose among them.
    last = values[: _most_directions(len(features))][-1] * (1 - _TIE)
    kept = np.count_nonzero(values > max(last, _SMALLEST_SINGULAR_VALUE * values[0]))
    return np.asarray(features @ (right[:kept].T / values[:kept]))


def _most_directions(rows: int) -> int:
    return max(rows // _ROWS_PER_DIRECTION, 1)


def _shuffles(strata: Indices, count: int, rng: np.random.Generator) -> Iterator[Indices]:
    """Batches of permutations that keep each row in its stratum. `strata` is sorted. Each replaces the last."""
    keys, indices = np.empty((_batch_size(len(strata)), len(strata))), np.arange(len(strata))
    for start in range(0, count, len(keys)):
        drawn = rng.random(out=keys[: count - start])
        yield np.argsort(drawn + strata) if strata[-1] else _indices_in(_sort(drawn, indices))


def _batch_size(rows: int) -> int:
    return max(_ROWS_AT_ONCE // rows, 1)


def rank_products(p: Floats, q: Floats, batches: Iterable[Indices]) -> Iterator[Floats]:
    """The sum of uv for each pairing, which gives the row of `p` that goes with each row of `q`.

    The canonical pair is fitted again for every pairing: it overfits, and must do so under the null as well.
    """
    n, batch, indices = len(p), _batch_size(len(p)), np.arange(len(p))
    pieces = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, n, _ROWS_AT_ONCE)]
    # Made once: fresh memory for each pairing would cost a large site as much as the arithmetic.
    all_scores, all_u, all_paired = np.empty((batch, n)), np.empty((batch, n), np.int32), np.empty((batch, n), np.int32)
    untied = 2 * indices + 2
    for pairings in batches:
        scores, u, paired = all_scores[: len(pairings)], all_u[: len(pairings)], all_paired[: len(pairings)]
        crossed = sum(p.take(pairings[:, rows], axis=0).mT @ q[rows] for rows in pieces)
        left, _, right = np.linalg.svd(crossed, full_matrices=False)
        starts = n * np.arange(len(pairings))[:, None]
        ranks = _doubled_ranks(_sort(np.matmul(left[:, :, 0], p.T, out=scores), indices), untied)
        by_u = _indices_in(scores)
        for rows in pieces:
            u.reshape(-1)[by_u[:, rows] + starts] = ranks[..., rows]
        for rows in pieces:
            paired[:, rows] = u.take(pairings[:, rows] + starts)
        ranks = _doubled_ranks(_sort(np.matmul(right[:, 0], q.T, out=scores), indices), untied)
        by_v = _indices_in(scores)
        sums = [np.vecdot(paired.take(by_v[:, rows] + starts), ranks[..., rows], dtype=float) for rows in pieces]
        yield np.sum(sums, axis=0) / (2 * n) ** 2


def _doubled_ranks(scores: Floats, untied: Indices) -> Indices:
    """Twice the mid-ranks, which makes them whole. Each row of `scores` is sorted, and has length 1."""
    n, is_new = len(untied), np.ones(scores.shape, bool)
    for start in range(0, n, _ROWS_AT_ONCE):
        gaps = np.diff(scores[:, start : start + _ROWS_AT_ONCE + 1])
        is_new[:, start + 1 : start + _ROWS_AT_ONCE + 1] = gaps > _SCORE_TIE / np.sqrt(n)
    if is_new.all():
        return untied
    firsts = np.flatnonzero(is_new)
    counts = np.diff(firsts, append=scores.size)
    return np.repeat(2 * (firsts % n) + counts + 1, counts).reshape(scores.shape)


def _sort(scores: Floats, indices: Indices) -> Floats:
    """Sorts each row in place. `indices` counts from 0.

    Each score's last bits are replaced by its index, because numpy's `sort` is several times as fast as `argsort`.
    """
    bits = scores.view(np.int64)
    bits &= -1 << len(indices).bit_length()
    bits |= indices
    scores.sort()
    return scores


def _indices_in(scores: Floats) -> Indices:
    """Where each score was before `_sort`, in the memory of `scores`."""
    bits = scores.view(np.int64)
    bits &= (1 << scores.shape[1].bit_length()) - 1
    return bits
