"""From a row for each client and layer to a tree, and to a cut of it for each layer.

A partition gives each client a group number, counted from 0 in the order of the clients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Distance = Literal["gradient", "centred", "cosine", "frobenius"]
"""`gradient` is `centred` on other rows: the clients' mean gradients in place of their B matrices."""
Matrix = NDArray[np.float64]
Partition = list[int]


@dataclass(frozen=True)
class Cut:
    groups: Partition
    scores: dict[int, float]
    """The score of each number of groups that was considered."""


def cosines(rows: Matrix) -> Matrix:
    """The cosines between rows. Rows of zeros count as like each other, and unlike any other row."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    directions = np.hstack([rows / np.where(lengths > 0, lengths, 1), lengths == 0])
    products: Matrix = directions @ directions.T
    return products


def distances(rows: Matrix, kind: Distance) -> Matrix:
    from scipy.spatial.distance import pdist, squareform

    if kind == "frobenius":
        return np.asarray(squareform(pdist(rows)))
    # What all clients learn alike says nothing of their groups, and can be most of B.
    apart = 1 - cosines(rows if kind == "cosine" else rows - rows.mean(axis=0))
    return np.where(apart < 1e-12, 0, apart)


def distances_to_last(rows: Matrix, kind: Distance) -> Matrix:
    if kind in ("gradient", "centred"):
        return distances_to_last(rows - rows.mean(axis=0), "cosine")
    return np.array([distances(rows[[row, -1]], kind)[0, 1] for row in range(len(rows))])


def build_tree(apart: Matrix) -> list[list[float]]:
    """Average linkage. A merge is two nodes and their distance; merge i makes node N + i."""
    from scipy.cluster.hierarchy import linkage

    return linkage(apart[np.triu_indices(len(apart), 1)], "average")[:, :3].tolist() if len(apart) > 1 else []


def cut_tree(merges: Sequence[Sequence[float]], count: int) -> Partition:
    """Cut after the first N - count merges. A cut by height would give too few groups where heights tie."""
    clients = len(merges) + 1
    node_of = np.arange(clients)
    for node, (first, second, _) in enumerate(merges[: clients - count], start=clients):
        node_of[(node_of == first) | (node_of == second)] = node
    return numbered(node_of.tolist())


def pruned(merges: Sequence[Sequence[float]], differ: Callable[[list[int]], bool]) -> tuple[list[list[float]], int]:
    """The tree with alike clients joined first, at distance 0, and how many groups of alike clients it has.

    From the root down, a node stays a split only if its parent does and its clients `differ`.
    """
    clients = len(merges) + 1
    under = [[client] for client in range(clients)]
    for first, second, _ in merges:
        under.append(under[int(first)] + under[int(second)])
    splits, waiting = set(), [len(under) - 1]
    while waiting:
        if (node := waiting.pop()) >= clients and differ(under[node]):
            splits.add(node)
            waiting += map(int, merges[node - clients][:2])
    order = sorted(range(clients, len(under)), key=splits.__contains__)
    number = {node: new for new, node in enumerate([*range(clients), *order])}
    joined = []
    for node in order:
        first, second, height = merges[node - clients]
        joined.append([number[int(first)], number[int(second)], height if node in splits else 0.0])
    return joined, len(splits) + 1


def numbered(labels: Sequence[object]) -> Partition:
    numbers: dict[object, int] = {}
    return [numbers.setdefault(label, len(numbers)) for label in labels]


def silhouette(groups: Partition, apart: Matrix) -> float:
    """Score a partition into 2 to N - 1 groups. Singletons and 0 / 0 score 0."""
    from sklearn.metrics import silhouette_score

    return float(silhouette_score(apart, groups, metric="precomputed"))


def best_cut(merges: Sequence[Sequence[float]], apart: Matrix, counts: range, tau: float) -> Cut:
    """The cut with the best silhouette score. A single group scores tau, and a tie goes to fewer groups."""
    scores = {count: tau if count == 1 else silhouette(cut_tree(merges, count), apart) for count in counts}
    return Cut(cut_tree(merges, max(scores, key=scores.__getitem__, default=1)), scores)


def nested_cuts(
    merges: Sequence[Sequence[float]], layers: Sequence[Matrix], tau: float, window: int, most: int | None = None
) -> list[Cut]:
    """c_l is the best c with c_(l-1) <= c < min(N, c_(l-1) + K): the one tree's groups, by this layer's distances.

    No layer has more than `most`.
    """
    cuts, count = [], 1
    for apart in layers:
        end = min(len(apart), count + window, (most or len(apart)) + 1)
        cuts.append(best_cut(merges, apart, range(count, end), tau))
        count = max(cuts[-1].groups) + 1
    return cuts


def independent_cuts(layers: Sequence[Matrix], tau: float, window: int) -> list[Cut]:
    """Each layer has its own tree, and may have as many groups as the last of the nested cuts could."""
    most = 1 + len(layers) * (window - 1)
    return [best_cut(build_tree(apart), apart, range(1, min(len(apart), most + 1)), tau) for apart in layers]


def likeness(features: Sequence[Matrix], groups: Partition) -> float | None:
    """The mean cosine of B across groups, over its mean within them. Near 1, the groups are arbitrary."""
    cosine = np.mean([cosines(rows) for rows in features], axis=0)
    is_together = np.equal.outer(groups, groups)
    within, across = cosine[is_together & ~np.eye(len(groups), dtype=bool)], cosine[~is_together]
    return float(across.mean() / within.mean()) if within.size and across.size and within.mean() > 0 else None


def nearest_group(groups: Partition, apart: Matrix, among: Sequence[int]) -> int:
    """Of the groups that the clients `among` are in, the one at the least mean distance; `apart` is one row."""
    candidates = sorted({groups[client] for client in among})
    return min(candidates, key=lambda group: apart[: len(groups)][np.equal(groups, group)].mean())
