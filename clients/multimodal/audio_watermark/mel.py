"""A small codec: a token is the nearest of some log-mel frames, and is decoded by Griffin and Lim's method.

Its codebook is fitted by k-means from sums alone. Frames and centroids are whole numbers, so every distance and sum is
exact, and the codebook does not depend on how the audio is split among clients.
"""

import copy
import math
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsim import Weights
from fedsim.clients.multimodal.audio_watermark.mark import Tokens
from fedsim.clients.multimodal.audio_watermark.sound import Samples
from fedsim.toolkit.randomness import stream

BANDS, FRAMES_A_SECOND = 40, 50
_FLOOR, _LEVELS, _FINE_LEVELS = 1e-2, 64, 2**24
_GROWTH, _SETTLING_STEPS, _GRIFFIN_LIM_STEPS = 1.4, 6, 16
_FRAMES_AT_ONCE = 1024


class MelCodec:
    streams = 1

    def __init__(
        self,
        tokens: Annotated[int, Field(ge=2, le=8192, description="The size of the codebook.")] = 512,
        sample_rate: Annotated[
            int, Field(ge=8000, le=48_000, description="The sample rate that audio is resampled to.")
        ] = 16_000,
    ) -> None:
        self.tokens, self.sample_rate, self._hop = tokens, sample_rate, sample_rate // FRAMES_A_SECOND
        self._window = torch.hann_window(2 * self._hop)
        self._filters = _mel_filters(self._hop + 1, sample_rate)
        self.codebook: Weights = {"centroids": torch.zeros(1, BANDS, dtype=torch.float64)}
        """Once it is fitted, it also has each token's mean magnitudes, as `spectra`."""

    @property
    def vocabulary(self) -> int:
        return len(self.codebook["centroids"]) if self.is_fitted else self.tokens

    @property
    def is_fitted(self) -> bool:
        return "spectra" in self.codebook

    @property
    def fitting_steps(self) -> int:
        return math.ceil(math.log(self.tokens, _GROWTH)) + _SETTLING_STEPS

    def with_codebook(self, codebook: Weights) -> Self:
        other = copy.copy(self)
        other.codebook = codebook
        return other

    def encode(self, samples: Samples) -> Tokens:
        return self._nearest(self.frames(samples)).numpy()[None]

    def distances(self, samples: Samples) -> list[Tensor]:
        frames, centroids = self.frames(samples).double(), self.codebook["centroids"]
        return [(frames.square().sum(dim=1, keepdim=True) + centroids.square().sum(dim=1)) - 2 * frames @ centroids.T]

    def decode(self, tokens: Tokens) -> Samples:
        wanted = self.codebook["spectra"][torch.tensor(tokens[0])].T
        length = (wanted.shape[1] - 1) * self._hop + self._hop // 2
        angles = torch.from_numpy(stream(0, "phases").uniform(0, 2 * math.pi, wanted.shape)).float()
        spectrum = torch.polar(wanted, angles)
        for _ in range(_GRIFFIN_LIM_STEPS):
            spectrum = wanted * self._spectrum(self._sound(spectrum, length)).sgn()
        return self._sound(spectrum, length).numpy()

    def frames(self, samples: Samples) -> Tensor:
        """The log-mel frames of some samples, rounded to whole numbers."""
        bands = self._magnitudes(samples) @ self._filters
        return ((bands / _FLOOR).log1p() * _LEVELS).round().to(torch.int16)

    def blank_sums(self, is_last: bool) -> Weights:
        size = len(self.codebook["centroids"])
        widths = {"frames": 1, "sums": BANDS, "squares": BANDS} | ({"spectra": self._hop + 1} if is_last else {})
        return {name: torch.zeros(size, width, dtype=torch.float64) for name, width in widths.items()}

    def add_to(self, sums: Weights, frames: Tensor, samples: Samples | None = None) -> None:
        """A client's half of one step of k-means. The last step also needs the frames' `samples`."""
        nearest, values = self._nearest(frames), frames.double()
        added = {"frames": torch.ones_like(values[:, :1]), "sums": values, "squares": values**2}
        if samples is not None:
            added["spectra"] = (self._magnitudes(samples).double() * _FINE_LEVELS).round()
        for name, each in added.items():
            sums[name].index_add_(0, nearest, each)

    def next_codebook(self, sums: Weights, rng: np.random.Generator) -> Weights:
        """The server's half: move each centroid to its mean and, until there are enough, split the widest."""
        used = sums["frames"][:, 0] > 0
        means = {name: total[used] / sums["frames"][used] for name, total in sums.items()}
        centroids = means["sums"]
        if "spectra" in sums:
            return {"centroids": centroids.round(), "spectra": (means["spectra"] / _FINE_LEVELS).float()}
        variances = (means["squares"] - centroids**2).clamp(min=0)
        errors = variances.sum(dim=1) * sums["frames"][used, 0]
        more = min(math.ceil(len(centroids) * _GROWTH), self.tokens) - len(centroids)
        widest = errors.argsort(descending=True, stable=True)[: min(more, int(errors.count_nonzero()))]
        apart = variances[widest].sqrt() / 4 * torch.from_numpy(rng.choice([-1, 1], (len(widest), BANDS)))
        halves = centroids[widest] + apart
        centroids[widest] -= apart
        return {"centroids": torch.cat([centroids, halves]).round()}

    def _nearest(self, frames: Tensor) -> Tensor:
        centroids = self.codebook["centroids"]
        lengths = centroids.square().sum(dim=1)
        parts = frames.split(_FRAMES_AT_ONCE)
        return torch.cat([lengths.addmm(part.double(), centroids.T, alpha=-2).min(dim=1).indices for part in parts])

    def _magnitudes(self, samples: Samples) -> Tensor:
        return self._spectrum(torch.tensor(samples, dtype=torch.float32)).abs().T

    def _spectrum(self, samples: Tensor) -> Tensor:
        size = len(self._window)
        return torch.stft(samples, size, self._hop, window=self._window, pad_mode="constant", return_complex=True)

    def _sound(self, spectrum: Tensor, length: int) -> Tensor:
        samples: Tensor = torch.istft(spectrum, len(self._window), self._hop, window=self._window, length=length)
        return samples


def _mel_filters(bins: int, rate: int) -> Tensor:
    """Triangles that are evenly spaced in mels. Each takes a weighted mean of its bins."""
    edges = 700 * np.expm1(np.linspace(0, math.log1p(rate / 2 / 700), BANDS + 2))
    hertz = np.linspace(0, rate / 2, bins)
    filters = np.stack([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)], axis=1)
    return torch.from_numpy(filters / filters.sum(axis=0)).float()
