"""Clusters of the tokens that a codec confuses when it decodes and encodes again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array, csr_array

from fedsim.toolkit.options import import_optional

Algorithm = Literal["louvain", "leiden"]
Counts = Any
"""A sparse square matrix: at [i, j], the frames whose token was i and then j."""
Clusters = NDArray[np.int64]

FEWEST_CLUSTERS, LARGEST_SHARE = 32, 0.2
_SEED = 27  # the authors'


def count_pairs(clips: Iterable[tuple[ArrayLike, ArrayLike]], vocabulary: int) -> Counts:
    """Count how often each token of one stream becomes each other token when audio is decoded and re-encoded.

    Args:
        clips: For each clip, its tokens before and after. The longer sequence is truncated.
        vocabulary: The number of tokens in the stream.

    Returns:
        A sparse square matrix, with a row for each token before and a column for each token after.

    Examples:
        >>> from fedsim.clients.multimodal.audio_watermark import count_pairs
        >>> count_pairs([([0, 0, 1], [0, 1, 1])], vocabulary=2).toarray().tolist()
        [[1, 1], [0, 1]]
    """
    pairs = [np.empty((2, 0), np.int64)]
    for first, second in clips:
        before, after = np.asarray(first), np.asarray(second)
        pairs.append(np.stack([before[: len(after)], after[: len(before)]]))
    rows, columns = np.concatenate(pairs, axis=1)
    return csr_array((np.ones(len(rows), np.int64), (rows, columns)), shape=(vocabulary, vocabulary))


def find_clusters(
    counts: Counts, min_count: int = 1, resolution: float = 1.0, algorithm: Algorithm = "louvain"
) -> Clusters:
    """Cluster the tokens that a codec confuses, by directed modularity.

    Args:
        counts: The matrix from `count_pairs`. Its diagonal is ignored.
        min_count: Smaller counts are ignored.
        resolution: A higher value gives smaller clusters.
        algorithm: The authors use `leiden`, which needs the extra of that name, under the GPL. `louvain` has the same
            objective.

    Returns:
        The cluster of each token.

    Examples:
        >>> from fedsim.clients.multimodal.audio_watermark import count_pairs, find_clusters
        >>> find_clusters(count_pairs([([0, 1, 2, 3], [1, 0, 3, 2])], vocabulary=4)).tolist()
        [0, 0, 1, 1]
    """
    (entries := coo_array(counts, copy=True)).sum_duplicates()  # which also sorts them, so equal counts give one map
    kept, size = (entries.row != entries.col) & (entries.data >= max(min_count, 1)), entries.shape[0]
    edges = list(zip(*(values[kept].tolist() for values in (entries.row, entries.col, entries.data)), strict=True))
    search = {"louvain": _louvain, "leiden": _leiden}[algorithm]
    groups = search(size, edges, resolution) if edges else [[token] for token in range(size)]
    clusters = np.empty(size, np.int64)
    for number, group in enumerate(sorted(map(sorted, groups))):
        clusters[group] = number
    return clusters


def _louvain(size: int, edges: list[tuple[int, int, int]], resolution: float) -> Iterable[Iterable[int]]:
    import networkx

    graph = networkx.empty_graph(size, networkx.DiGraph)
    graph.add_weighted_edges_from(edges)
    return list(networkx.community.louvain_communities(graph, resolution=resolution, seed=_SEED))


def _leiden(size: int, edges: list[tuple[int, int, int]], resolution: float) -> Iterable[Iterable[int]]:
    leidenalg, igraph = (import_optional(name, "Leiden", "leiden") for name in ("leidenalg", "igraph"))
    graph, weights = igraph.Graph(size, [edge[:2] for edge in edges], directed=True), [edge[2] for edge in edges]
    kind = leidenalg.RBConfigurationVertexPartition
    return list(leidenalg.find_partition(graph, kind, weights=weights, resolution_parameter=resolution, seed=_SEED))


def matches(counts: Counts, clusters: Clusters | None = None) -> int:
    """The frames that keep their token or, given a map, their cluster."""
    entries = coo_array(counts)
    own = np.arange(entries.shape[0]) if clusters is None else np.asarray(clusters)
    return int(entries.data[own[entries.row] == own[entries.col]].sum())


def match_rate(counts: Counts, clusters: Clusters | None = None) -> float:
    """The share of frames that keep their token, or their cluster, when audio is decoded and re-encoded.

    Args:
        counts: The matrix from `count_pairs`.
        clusters: The cluster of each token. Without it, tokens are compared.

    Examples:
        >>> from fedsim.clients.multimodal.audio_watermark import count_pairs, match_rate
        >>> counts = count_pairs([([0, 1], [0, 0])], vocabulary=2)
        >>> match_rate(counts), match_rate(counts, [0, 0])
        (0.5, 1.0)
    """
    return matches(counts, clusters) / max(int(counts.sum()), 1)


def largest_share(counts: Counts, clusters: Clusters) -> float:
    """The share of frames that fall in the largest cluster."""
    return float(np.bincount(clusters, counts.sum(axis=1)).max() / counts.sum())


@dataclass(frozen=True)
class Candidate:
    min_count: int
    resolution: float
    clusters: Clusters
    largest_share: float
    held_out_match: float

    @classmethod
    def of(cls, min_count: int, resolution: float, clusters: Clusters, counts: Counts, held_out: Counts) -> "Candidate":
        return cls(min_count, resolution, clusters, largest_share(counts, clusters), match_rate(held_out, clusters))

    @property
    def count(self) -> int:
        return int(self.clusters.max()) + 1

    @property
    def is_fine(self) -> bool:
        """Whether the clusters are small enough. A single cluster would always match, but could carry no mark."""
        return self.count >= FEWEST_CLUSTERS and self.largest_share <= LARGEST_SHARE


def sweep(
    counts: Counts, held_out: Counts, min_counts: Sequence[int], resolutions: Sequence[float], algorithm: Algorithm
) -> Candidate:
    """The best held-out match among the maps that are fine enough or, if none is, the one with the most clusters."""
    tried = [
        Candidate.of(*pair, find_clusters(counts, *pair, algorithm), counts, held_out)
        for pair in product(min_counts, resolutions)
    ]
    return max(tried, key=lambda each: (each.is_fine, each.held_out_match if each.is_fine else each.count))


def counts_to_json(streams: Iterable[Counts]) -> list[list[list[int]]]:
    """Write only the non-zero counts, so that a message's size does not grow with the vocabulary squared."""
    return [[each.row.tolist(), each.col.tolist(), each.data.tolist()] for each in map(coo_array, streams)]


def counts_from_json(streams: Any, vocabulary: int) -> list[Counts]:
    """Read what `counts_to_json` wrote. Raises ValueError for anything else."""
    found = [np.asarray(stream) for stream in streams] if isinstance(streams, list) else [np.empty(0)]
    for each in found:
        if each.ndim != 2 or len(each) != 3 or (each.size and (each.dtype.kind != "i" or each.min() < 0)):
            raise ValueError("the counts are not three lists of whole numbers")
    shape = (vocabulary, vocabulary)
    return [csr_array((each[2], (each[0], each[1])), shape) for each in (each.astype(np.int64) for each in found)]
