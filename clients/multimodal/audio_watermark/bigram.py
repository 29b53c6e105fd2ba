"""A stand-in for a generator, for those who bring none."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from fedsim.clients.multimodal.audio_watermark.clusters import Counts
from fedsim.clients.multimodal.audio_watermark.mark import Tokens, Watermark


def bigram() -> None:
    """Stands for the `Bigram` that a run fits."""


@dataclass(frozen=True)
class Bigram:
    """A generator that draws each stream's next token given its last. One count of the unigram smooths each row."""

    successions: Sequence[Counts]

    def __call__(self, mark: Watermark, frames: int, rng: np.random.Generator) -> Tokens:
        tokens, draws = np.empty((len(self.successions), frames), np.int64), rng.random((len(self.successions), frames))
        for stream, counts in enumerate(self.successions):
            own, shares = tokens[stream], _shares(counts)
            for frame in range(frames):
                weights = _after(counts, shares, own[frame - 1]) if frame else shares
                bias = mark.bias(own[:frame], stream)
                totals = (weights * np.exp(bias - bias.max())).cumsum()
                own[frame] = totals.searchsorted(draws[stream, frame] * totals[-1])
        return tokens

    def entropy(self) -> float:
        """The entropy of the next token in bits, averaged over tokens by frequency, and then over streams."""
        nats = 0.0
        for counts in self.successions:
            shares = _shares(counts)
            for token in np.unique(counts.indices):
                weights = _after(counts, shares, token)
                nats += shares[token] * entr(weights / weights.sum()).sum()
        return float(nats / np.log(2) / len(self.successions))


def _shares(counts: Counts) -> NDArray[np.float64]:
    frames = np.asarray(counts.sum(axis=0), np.float64) + 1e-9  # so that clips of one frame still give a generator
    return frames / float(frames.sum())


def _after(counts: Counts, shares: NDArray[np.float64], token: int) -> NDArray[np.float64]:
    weights, row = shares.copy(), slice(*counts.indptr[token : token + 2])
    weights[counts.indices[row]] += counts.data[row]
    return weights
