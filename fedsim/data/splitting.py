"""Holding rows out for validation and testing."""

import numpy as np
from numpy.typing import NDArray

from fedsim.common.randomness import scrambled
from fedsim.data.indices import Indices, stable_order
from fedsim.data.partitioners import group_rows

TRAIN, VALIDATION, TEST = range(3)


def hold_out(strata: Indices, groups: Indices | None, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Which rows to hold out: a stratified share, that never takes all and never divides a group."""
    if groups is not None:
        _, first, member = np.unique(groups, return_index=True, return_inverse=True)
        return hold_out(strata[first], None, share, rng)[member]
    total = len(strata)
    wanted = min(max(round(share * total), 1), total - 1) if share else 0
    is_held = np.zeros(total, bool)
    if wanted > 0:
        shuffled = rng.permutation(total)
        by_stratum = shuffled[stable_order(strata[shuffled])]
        # Even steps through sorted rows give each stratum its share to within one row.
        is_held[by_stratum[(np.arange(wanted) * total + rng.integers(total)) // wanted]] = True
    return is_held


def hold_out_of_each(strata: Indices, sizes: Indices, keys: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """`hold_out` for many sites, whose rows lie one after another. A site's key alone decides its draws."""
    site, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    draws = scrambled(keys[site], np.arange(len(site)) - starts[site] + 1) >> np.uint64(40)
    ranks = strata if strata.dtype.kind == "i" else np.unique(strata, return_inverse=True)[1]
    by_stratum = stable_order((site * (ranks.max(initial=0) + 1) + ranks << 24) + draws.astype(np.int64))
    wanted = np.minimum(np.rint(share * sizes).astype(np.int64).clip(min=1), (sizes - 1).clip(min=0))
    offsets = (scrambled(keys, np.zeros_like(sizes)) % sizes.clip(min=1).astype(np.uint64)).astype(np.int64)
    holder = np.repeat(np.arange(len(sizes)), wanted)
    steps = np.arange(len(holder)) - (np.cumsum(wanted) - wanted)[holder]
    is_held = np.zeros(len(site), bool)
    is_held[by_stratum[starts[holder] + (steps * sizes[holder] + offsets[holder]) // wanted[holder]]] = True
    return is_held


def deal_alike(owners: Indices, strata: Indices, new_strata: Indices, rng: np.random.Generator) -> Indices:
    """Owners for further rows, sharing each class as the training rows share it: a client is tested on its own mix."""
    holders = {int(strata[rows[0]]): np.sort(owners[rows]) for rows in group_rows(strata)}
    new_owners = np.empty(len(new_strata), np.int64)
    for rows in group_rows(new_strata):
        pool = holders.get(int(new_strata[rows[0]]), owners)
        steps = (np.arange(len(rows)) * len(pool) + rng.integers(len(pool))) // len(rows)
        new_owners[rng.permutation(rows)] = pool[steps]
    return new_owners
