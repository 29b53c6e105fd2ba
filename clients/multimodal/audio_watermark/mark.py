"""The keyed green list over clusters, and the test that finds it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from scipy.special import logsumexp
from scipy.stats import binom

Tokens = NDArray[np.int64]
"""A row for each stream, and a column for each frame."""

KEY_BYTES = range(16, 65)
LONGEST_CONTEXT = 8


@dataclass(frozen=True)
class Detection:
    green: int
    scored: int
    z: float
    evidence: float
    """-log10 p, which stays finite where p is too small for a float."""

    @property
    def p(self) -> float:
        """The chance of so many green trials in audio that was made without the key."""
        return float(10**-self.evidence)

    @classmethod
    def of(cls, green: int, scored: int, gamma: float) -> "Detection":
        """p = P(Binomial(scored, gamma) >= green)."""
        log_p = logsumexp(binom.logpmf(np.arange(green, scored + 1), scored, gamma)) if green else 0
        z = (green - gamma * scored) / math.sqrt(scored * gamma * (1 - gamma)) if scored else 0.0
        return cls(green, scored, z, max(0.0, -float(log_p) / math.log(10)))


@dataclass(frozen=True, eq=False)
class Watermark:
    """Adds `delta` to the logits of a share `gamma` of the clusters, which the key and the last `context` ones choose.

    `clusters` gives each token's cluster, with a row for each marked stream. The identity map is the scheme of
    Kirchenbauer et al. 2023. Unlike the authors' code, a hash colours each cluster by itself, and a repeated trial is
    scored once. So over random keys the trials are independent, and p is exact for any audio.
    """

    clusters: Tokens
    key: bytes = field(repr=False)
    gamma: float = 0.25
    delta: float = 2.0
    context: int = 1

    def __post_init__(self) -> None:
        clusters = np.atleast_2d(np.asarray(self.clusters))
        if not _are_tokens(clusters, clusters.shape[-1]) or not clusters.size:
            raise ValueError("clusters must hold a whole number for each token, from 0 to below the number of tokens")
        if not isinstance(self.key, bytes) or len(self.key) not in KEY_BYTES:
            raise ValueError("a key is 16 to 64 random bytes; create_key makes one")
        if not (0 < self.gamma < 1 and 0 <= self.delta < math.inf):
            raise ValueError("gamma must lie between 0 and 1, and delta be 0 or more")
        if not isinstance(self.context, int) or not 0 <= self.context <= LONGEST_CONTEXT:
            raise ValueError(f"context must be a whole number from 0 to {LONGEST_CONTEXT}")
        object.__setattr__(self, "clusters", clusters.astype(np.int64, copy=False))

    @property
    def streams(self) -> int:
        return len(self.clusters)

    @property
    def vocabulary(self) -> int:
        return int(self.clusters.shape[1])

    def bias(self, history: ArrayLike, stream: int = 0) -> NDArray[np.float64]:
        """What to add to the next logits of a stream, before any top-k. `history` holds that stream's tokens so far."""
        history = np.asarray(history, np.int64)
        if stream >= self.streams or len(history) < self.context or not self.delta:
            return np.zeros(self.vocabulary)
        own, last = self.clusters[stream], history[len(history) - self.context :]
        if not _are_tokens(last[None], self.vocabulary):
            raise ValueError(f"the history must hold one stream's tokens, from 0 to {self.vocabulary - 1}")
        trials = np.empty((own.max() + 1, self.context + 2), np.int64)
        trials[:, :-1], trials[:, -1] = [stream, *own[last]], np.arange(len(trials))
        return np.where(self.are_green(trials)[own], float(self.delta), 0.0)

    def trials(self, tokens: ArrayLike) -> Tokens:
        """The distinct rows of (stream, context, cluster) in a clip. The key plays no part in them."""
        tokens = np.atleast_2d(np.asarray(tokens))
        if not _are_tokens(tokens, self.vocabulary):
            raise ValueError(f"tokens must have a row for each stream, of numbers from 0 to {self.vocabulary - 1}")
        if tokens.shape[1] <= self.context:
            return np.empty((0, self.context + 2), np.int64)
        windows = (
            np.insert(sliding_window_view(own[row], self.context + 1), 0, stream, axis=1)
            for stream, (own, row) in enumerate(zip(self.clusters, tokens, strict=False))
        )
        return np.unique(np.concatenate(list(windows)), axis=0)

    def are_green(self, trials: Tokens) -> NDArray[np.bool_]:
        """Whether each row's keyed BLAKE2b, scaled to [0, 1), is below gamma. All numbers are little-endian."""
        keyed, content, size = blake2b(key=self.key, digest_size=8), trials.astype("<u4").tobytes(), 4 * trials.shape[1]
        digests = []
        for start in range(0, len(content), size):
            (digest := keyed.copy()).update(content[start : start + size])
            digests.append(digest.digest())
        return np.frombuffer(b"".join(digests), "<u8") < int(self.gamma * 2**64)

    def detect(self, tokens: ArrayLike) -> Detection:
        """Streams past the marked ones are ignored."""
        green = self.are_green(self.trials(tokens))
        return Detection.of(int(green.sum()), len(green), self.gamma)


def attribute(marks: Mapping[str, Watermark], tokens: ArrayLike) -> tuple[str, Detection]:
    """The name of the likeliest mark, with its p multiplied by the number that were tried."""
    name, best = max(((name, mark.detect(tokens)) for name, mark in marks.items()), key=lambda pair: pair[1].evidence)
    return name, replace(best, evidence=max(0.0, best.evidence - math.log10(len(marks))))


def _are_tokens(values: NDArray[Any], vocabulary: int) -> bool:
    if values.ndim != 2 or not len(values):
        return False
    return not values.size or bool(values.dtype.kind in "iu" and values.min() >= 0 and values.max() < vocabulary)
