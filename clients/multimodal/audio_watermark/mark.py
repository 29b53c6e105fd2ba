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
    """The result of testing a clip for a watermark.

    Args:
        green: The number of green trials.
        scored: The number of distinct trials.
        z: The z-score of `green`.
        evidence: -log10 p.
    """

    green: int
    scored: int
    z: float
    evidence: float
    """-log10 p, which stays finite where p is too small for a float."""

    @property
    def p(self) -> float:
        """The probability of at least this many green trials in audio that was made without the key."""
        return float(10**-self.evidence)

    @classmethod
    def of(cls, green: int, scored: int, gamma: float) -> "Detection":
        """Run the binomial test, `p = P(Binomial(scored, gamma) >= green)`, where `gamma` is the green share."""
        log_p = logsumexp(binom.logpmf(np.arange(green, scored + 1), scored, gamma)) if green else 0
        z = (green - gamma * scored) / math.sqrt(scored * gamma * (1 - gamma)) if scored else 0.0
        return cls(green, scored, z, max(0.0, -float(log_p) / math.log(10)))


@dataclass(frozen=True, eq=False)
class Watermark:
    """A keyed watermark on clusters of audio tokens (Milis, Qin, Wu and Huang 2026, arXiv:2605.25967).

    The key and the preceding clusters choose which clusters are green. A generator adds `bias` to its logits, and
    `detect` counts the green trials. With one token per cluster, this is the scheme of Kirchenbauer et al. 2023.

    Unlike in the authors' code, a hash colours each cluster separately, and a repeated trial counts once. The trials
    are therefore independent over random keys, and p is exact for any audio.

    Args:
        clusters: The cluster of each token, with one row per marked stream.
        key: 16 to 64 secret bytes.
        gamma: The share of clusters that is green.
        delta: What is added to the logits of green tokens.
        context: The number of preceding frames that choose the green clusters.

    Examples:
        >>> import numpy as np
        >>> from fedsim.clients.multimodal.audio_watermark import Watermark
        >>> mark, rng, tokens = Watermark(np.arange(64), key=bytes(16), delta=10), np.random.default_rng(0), []
        >>> for _ in range(30):
        ...     tokens.append(np.argmax(mark.bias(tokens) + rng.gumbel(size=64)))
        >>> mark.detect(tokens).p < 1e-6
        True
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
        """The number of marked streams."""
        return len(self.clusters)

    @property
    def vocabulary(self) -> int:
        """The number of tokens in each stream."""
        return int(self.clusters.shape[1])

    def bias(self, history: ArrayLike, stream: int = 0) -> NDArray[np.float64]:
        """What to add to a stream's next logits, before any top-k filter.

        Args:
            history: The stream's tokens so far.
            stream: The stream's index. An unmarked stream gets zeros.

        Returns:
            One value per token: `delta` for a green token, and otherwise 0.
        """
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
        """The distinct rows of (stream, context, cluster) in a clip's tokens. They do not depend on the key."""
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
        """Test a clip for the watermark.

        Args:
            tokens: The clip's tokens, with one row per stream. Unmarked streams are ignored.
        """
        green = self.are_green(self.trials(tokens))
        return Detection.of(int(green.sum()), len(green), self.gamma)


def attribute(marks: Mapping[str, Watermark], tokens: ArrayLike) -> tuple[str, Detection]:
    """Find which of several watermarks a clip most likely carries.

    Args:
        marks: The watermarks, by name.
        tokens: The clip's tokens, with one row per stream.

    Returns:
        The likeliest mark's name and its detection, whose p is multiplied by the number of marks.
    """
    name, best = max(((name, mark.detect(tokens)) for name, mark in marks.items()), key=lambda pair: pair[1].evidence)
    return name, replace(best, evidence=max(0.0, best.evidence - math.log10(len(marks))))


def _are_tokens(values: NDArray[Any], vocabulary: int) -> bool:
    if values.ndim != 2 or not len(values):
        return False
    return not values.size or bool(values.dtype.kind in "iu" and values.min() >= 0 and values.max() < vocabulary)
