"""Partitioning rows among clients, with no client left empty, and shifting the clients' inputs or labels."""

import heapq
import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch.nn.functional import affine_grid, grid_sample

from fedsim.common.errors import SettingError
from fedsim.common.randomness import stream
from fedsim.data.indices import Indices, stable_order
from fedsim.scenario.block import Count, Name

Clients = Annotated[Count, Field(description="How many clients there are.")]
MinSize = Annotated[Count, Field(description="Minimum training rows for a client, taken from the largest ones.")]
Alpha = Annotated[float, Field(gt=0, le=1e12, description="0.1 gives each client few labels; 100 is nearly IID.")]
SizeSkew = Annotated[
    float, Field(ge=0, le=10, description="The standard deviation of the logarithm of the clients' sizes.")
]


@dataclass(frozen=True)
class Sites:
    """A client for each natural site. Sites are known before the split, so `assignment` handles them itself."""

    column: Annotated[Name | None, Field(description="The column of sites. Default: a site per file.")] = None


def iid(
    labels: Indices,
    rng: np.random.Generator,
    clients: Clients = 10,
    size_skew: SizeSkew = 0.0,
    shuffle: Annotated[bool, Field(description="`false` gives each client consecutive rows.")] = True,
    min_size: MinSize = 1,
) -> Indices:
    """Assign rows at random. Without `size_skew` the clients' sizes differ by at most one row."""
    owners = _runs(len(labels), _sizes(len(labels), clients, size_skew, rng))
    owners = _fill_small_clients(owners, clients, min_size, rng)
    return rng.permutation(owners) if shuffle else np.sort(owners)


def dirichlet(
    labels: Indices,
    rng: np.random.Generator,
    clients: Clients = 10,
    alpha: Alpha = 0.5,
    size_skew: SizeSkew = 0.0,
    min_size: MinSize = 1,
) -> Indices:
    """Each class is shared among the clients in proportions drawn from Dirichlet(alpha), times their sizes."""
    sizes = _sizes(len(labels), clients, size_skew, rng)
    owners = np.empty(len(labels), np.int64)
    for rows in group_rows(labels):
        _share_out(rows, sizes * rng.dirichlet(np.full(clients, alpha)), owners, rng)
    return _fill_small_clients(owners, clients, min_size, rng)


def balanced_dirichlet(
    labels: Indices, rng: np.random.Generator, clients: Clients = 10, alpha: Alpha = 0.5, min_size: MinSize = 1
) -> Indices:
    """Li et al. 2022 (arXiv:2102.02079): as `dirichlet`, but a client with the mean size gets no more classes."""
    _require_rows(len(labels), clients)
    owners, sizes = np.empty(len(labels), np.int64), np.zeros(clients, np.int64)
    for rows in group_rows(labels):
        has_room, shares = sizes < len(labels) / clients, np.zeros(clients)
        shares[has_room] = rng.dirichlet(np.full(has_room.sum(), alpha))
        _share_out(rows, shares, owners, rng)
        sizes += np.bincount(owners[rows], minlength=clients)
    return _fill_small_clients(owners, clients, min_size, rng)


def few_labels(
    labels: Indices,
    rng: np.random.Generator,
    clients: Clients = 10,
    per_client: Annotated[Count, Field(description="How many labels each client has.")] = 2,
) -> Indices:
    """Li et al. 2022: each client holds `per_client` labels, and a label's rows go evenly to those that hold it.

    The labels are first dealt round in order, so that each has a holder. A client's other labels are random.
    """
    _require_rows(len(labels), clients)
    classes = group_rows(labels)
    if not len(classes) / clients <= per_client <= len(classes):
        raise SettingError(
            "partition.per_client",
            f"it is {per_client}, but {clients} clients share {len(classes)} labels. "
            f"Make it from {math.ceil(len(classes) / clients)} to {len(classes)}.",
        )
    holders: list[list[int]] = [[] for _ in classes]
    for client in range(clients):
        dealt = np.arange(client % len(classes), len(classes), clients)
        drawn = rng.choice(np.delete(np.arange(len(classes)), dealt), per_client - len(dealt), replace=False)
        for label in (*dealt, *drawn):
            holders[label].append(client)
    owners = np.empty(len(labels), np.int64)
    for rows, own in zip(classes, holders, strict=True):
        owners[rng.permutation(rows)] = np.resize(rng.permutation(own), len(rows))
    return _fill_small_clients(owners, clients, 1, rng)


def shards(
    labels: Indices,
    rng: np.random.Generator,
    clients: Clients = 10,
    per_client: Annotated[Count, Field(description="How many shards each client has.")] = 2,
    size_skew: SizeSkew = 0.0,
    min_size: MinSize = 1,
) -> Indices:
    """McMahan et al. 2017: sort by label, cut into shards, and deal `per_client` of them to each client."""
    sizes, count = _sizes(len(labels), clients, size_skew, rng), clients * per_client
    if count > len(labels):
        raise SettingError(
            "partition.per_client",
            f"{clients} clients with {per_client} shards each need {count} training rows, but there are "
            f"{len(labels)}. Lower it to {len(labels) // clients}, or lower partition.clients.",
        )
    shuffled = rng.permutation(len(labels))
    owners = np.empty(len(labels), np.int64)
    owner_of_shard, rank = np.divmod(rng.permutation(count), per_client)
    in_label_order = owner_of_shard[_runs(len(labels), sizes[owner_of_shard])]
    if np.bincount(in_label_order).min() < min_size:  # the shards are cut anew, so that no client gains labels
        rows = np.bincount(_fill_small_clients(in_label_order, clients, min_size, rng))
        in_label_order = np.repeat(owner_of_shard, (rows[owner_of_shard] + rank) // per_client)
    owners[shuffled[stable_order(labels[shuffled])]] = in_label_order
    return owners


def group_rows(keys: Indices) -> list[Indices]:
    """The positions of each value that occurs, by ascending value."""
    order = stable_order(keys)
    sizes = np.bincount(keys - keys.min()) if len(keys) else keys
    return np.split(order, np.cumsum(sizes[sizes > 0]))[:-1]


def _share_out(rows: Indices, shares: NDArray[np.float64], owners: Indices, rng: np.random.Generator) -> None:
    """Give these rows owners, in proportion to `shares`."""
    edges = np.cumsum(shares)
    # Even steps with a random start follow the proportions closely, and favour no client when rounding.
    points = (np.arange(len(rows)) + rng.random()) / len(rows) * edges[-1]
    owners[rng.permutation(rows)] = np.searchsorted(edges, points).clip(max=len(shares) - 1)


def _runs(rows: int, sizes: NDArray[np.float64]) -> Indices:
    """0, 0, ..., 1, 1, ...: one row for each run, and the rest in proportion to `sizes`."""
    edges = np.rint(np.cumsum(sizes) / sizes.sum() * (rows - len(sizes))).astype(np.int64)
    return np.repeat(np.arange(len(sizes)), 1 + np.diff(edges, prepend=0))


def _sizes(rows: int, clients: int, skew: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """The clients' relative sizes."""
    _require_rows(rows, clients)
    return rng.lognormal(0, skew, clients) if skew else np.ones(clients)


def _require_rows(rows: int, clients: int) -> None:
    if clients > rows:
        raise SettingError(
            "partition.clients",
            f"there are {clients} clients but only {rows} training rows. Lower it to {rows} or fewer.",
        )


def _fill_small_clients(owners: Indices, clients: int, least: int, rng: np.random.Generator) -> Indices:
    """Each row that a client lacks comes from the client that is then largest. Redrawing might never end."""
    if clients * least > len(owners):
        raise SettingError(
            "partition.min_size",
            f"{clients} clients with {least} rows each need {clients * least} training rows, but there are "
            f"{len(owners)}. Lower it to {len(owners) // clients}, or lower partition.clients.",
        )
    sizes = np.bincount(owners, minlength=clients)
    if sizes.min() >= least:
        return owners
    order, starts = stable_order(owners), np.cumsum(sizes) - sizes
    for donor in np.flatnonzero(sizes > least):
        rng.shuffle(order[starts[donor] : starts[donor] + sizes[donor]])
    # Each donor is one number, which sorts by falling size and then by client.
    donors = (np.arange(clients) - sizes * clients)[sizes > least].tolist()
    heapq.heapify(donors)
    for client in np.repeat(np.arange(clients), (least - sizes).clip(min=0)):
        negated_size, donor = divmod(donors[0], clients)
        owners[order[starts[donor] - negated_size - 1]] = client
        heapq.heapreplace(donors, donors[0] + clients)
    return owners


def _degree(owners: Indices, clients: int) -> NDArray[np.float64]:
    """0 for the first client's rows, rising evenly to 1 for the last's."""
    return np.asarray(owners.clip(min=0) / max(clients - 1, 1))


def rotate(x: NDArray[Any], owners: Indices, clients: int, degrees: float) -> None:
    """Turn each client's images anticlockwise by its own angle."""
    if x.ndim != 4:
        raise SettingError("partition.rotate", "only images can be rotated. Remove it, or use partition.noise.")
    angles = torch.from_numpy(np.radians(degrees * _degree(owners, clients)))
    aspect = x.shape[2] / x.shape[3]
    for images, angle in zip(torch.from_numpy(x).split(1024), angles.split(1024), strict=True):
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        turn = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], dim=1).view(-1, 2, 3).to(images)
        images.copy_(grid_sample(images, affine_grid(turn, list(images.shape), False), align_corners=False))


def add_noise(x: NDArray[Any], owners: Indices, names: list[str], spread: float, seed: int) -> None:
    """Add fixed Gaussian noise to each client's prepared inputs, with its own standard deviation."""
    if x.dtype.kind != "f":
        raise SettingError("partition.noise", "noise cannot be added to characters. Remove it.")
    levels = spread * _degree(owners, len(names))
    for rows in group_rows(owners):
        if level := levels[rows[0]]:
            x[rows] += level * stream(seed, "noise", names[owners[rows[0]]]).standard_normal(x[rows].shape)


def shift_concepts(y: Indices, owners: Indices, classes: int, concepts: int) -> Indices:
    """Client k is in group k mod `concepts`, and group g calls class c class (c + g) mod the number of classes."""
    if concepts > classes:
        limit = f"there are only {classes} classes. Lower it to {classes}" if classes else "it needs classes. Remove it"
        raise SettingError("partition.concepts", f"{limit}.")
    return np.asarray((y + owners.clip(min=0) % concepts) % classes)
