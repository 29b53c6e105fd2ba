"""Ways to deal rows to clients. Each returns the client number of every row, and leaves no client empty."""

import heapq
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.common.errors import SettingError
from fedsim.data.indices import Indices, stable_order
from fedsim.scenario.schema import Count, Name

Clients = Annotated[Count, Field(description="How many clients there are.")]
SizeSkew = Annotated[
    float, Field(ge=0, le=10, description="The standard deviation of the logarithm of the clients' sizes.")
]


@dataclass(frozen=True)
class Sites:
    """Natural clients. They are known before the split, so `assigning` deals with them itself."""

    column: Annotated[Name | None, Field(description="Default: a client for each file.")] = None


def iid(
    labels: Indices,
    rng: np.random.Generator,
    clients: Clients = 10,
    size_skew: SizeSkew = 0.0,
    shuffle: Annotated[bool, Field(description="`false` deals consecutive slices.")] = True,
) -> Indices:
    """Without a skew the shares differ by at most one row. Without `shuffle` they are consecutive slices."""
    owners = _runs(len(labels), _sizes(len(labels), clients, size_skew, rng))
    return rng.permutation(owners) if shuffle else owners


def dirichlet(
    labels: Indices,
    rng: np.random.Generator,
    clients: Clients = 10,
    alpha: Annotated[
        float, Field(gt=0, le=1e12, description="0.1 leaves a client few labels; 100 is nearly IID.")
    ] = 0.5,
    size_skew: SizeSkew = 0.0,
) -> Indices:
    """Each class is shared among the clients in proportions drawn from Dirichlet(alpha), times their sizes."""
    sizes = _sizes(len(labels), clients, size_skew, rng)
    owners = np.empty(len(labels), np.int64)
    for rows in group_rows(labels):
        edges = np.cumsum(sizes * rng.dirichlet(np.full(clients, alpha)))
        # Even steps with a random start follow the proportions closely, and favour no client when rounding.
        points = (np.arange(len(rows)) + rng.random()) / len(rows) * edges[-1]
        owners[rng.permutation(rows)] = np.searchsorted(edges, points).clip(max=clients - 1)
    return _fill_empty_clients(owners, clients, rng)


def shards(
    labels: Indices,
    rng: np.random.Generator,
    clients: Clients = 10,
    per_client: Annotated[Count, Field(description="Shards for each client.")] = 2,
    size_skew: SizeSkew = 0.0,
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
    owner_of_shard = rng.permutation(count) // per_client
    by_label = shuffled[stable_order(labels[shuffled])]
    owners[by_label] = owner_of_shard[_runs(len(labels), sizes[owner_of_shard])]
    return owners


def group_rows(keys: Indices) -> list[Indices]:
    """The positions of each value that occurs, by ascending value."""
    order = stable_order(keys)
    sizes = np.bincount(keys - keys.min()) if len(keys) else keys
    return np.split(order, np.cumsum(sizes[sizes > 0]))[:-1]


def _runs(rows: int, sizes: NDArray[np.float64]) -> Indices:
    """0, 0, ..., 1, 1, ...: one row for each run, and the rest in proportion to `sizes`."""
    edges = np.rint(np.cumsum(sizes) / sizes.sum() * (rows - len(sizes))).astype(np.int64)
    return np.repeat(np.arange(len(sizes)), 1 + np.diff(edges, prepend=0))


def _sizes(rows: int, clients: int, skew: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """The clients' relative sizes."""
    if clients > rows:
        raise SettingError(
            "partition.clients",
            f"there are {clients} clients but only {rows} training rows. Lower it to {rows} or fewer.",
        )
    return rng.lognormal(0, skew, clients) if skew else np.ones(clients)


def _fill_empty_clients(owners: Indices, clients: int, rng: np.random.Generator) -> Indices:
    """Give each empty client one row of the client that is then largest. Redrawing might never end."""
    sizes = np.bincount(owners, minlength=clients)
    if sizes.all():
        return owners
    order, starts = stable_order(owners), np.cumsum(sizes) - sizes
    for donor in np.flatnonzero(sizes > 1):
        rng.shuffle(order[starts[donor] : starts[donor] + sizes[donor]])
    # Each donor is one number, which sorts by falling size and then by client.
    donors = (np.arange(clients) - sizes * clients)[sizes > 1].tolist()
    heapq.heapify(donors)
    for client in np.flatnonzero(sizes == 0):
        negated_size, donor = divmod(donors[0], clients)
        owners[order[starts[donor] - negated_size - 1]] = client
        heapq.heapreplace(donors, donors[0] + clients)
    return owners
