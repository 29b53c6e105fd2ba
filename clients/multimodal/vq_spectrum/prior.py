"""An autoregressive prior over a trained autoencoder's codes, from which images are generated."""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from fedsim import INPUT, Run, SettingError, load
from fedsim.clients.multimodal.vq_spectrum.network import Autoencoder
from fedsim.toolkit.training import image_shape

_IMAGES_AT_ONCE = 256


class Prior(nn.Module):
    """A GRU that generates the grid of codes in reading order. The frozen autoencoder is never sent.

    Each step reads its position, the previous code and the code above.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        autoencoder: Annotated[Path, INPUT, Field(description="The folder of a run that trained a vq-autoencoder.")],
        width: Annotated[int, Field(ge=1, le=4096, description="The width of the embeddings and the GRU.")] = 64,
    ) -> None:
        super().__init__()
        channels, *self.sides = image_shape(shape, "vq-prior")
        self.autoencoder = _trained(autoencoder, channels)
        self.grid = self.autoencoder.grid(*self.sides)
        self.outside = self.autoencoder.codes
        """The number that stands for a code beyond the grid's edge."""
        self.before, self.above = (nn.Embedding(self.outside + 1, width) for _ in range(2))
        self.places = nn.Embedding(math.prod(self.grid), width)
        self.gru, self.head = nn.GRU(width, width, batch_first=True), nn.Linear(width, self.outside)

    def forward(self, images: Tensor) -> Tensor:
        """Each image's negative log-likelihood, in nats a code."""
        return self.surprise(self.autoencoder.encode(images)).mean(dim=1)

    def surprise(self, codes: Tensor) -> Tensor:
        """The negative log-probability of each code given the earlier ones, with shape (images, positions)."""
        line = codes.flatten(1)
        before, above = (pad(line, (back, 0), value=self.outside)[:, :-back] for back in (1, self.grid[1]))
        states, _ = self.gru(self.before(before) + self.above(above) + self.places.weight)
        return cross_entropy(self.head(states).flatten(0, 1), line.flatten(), reduction="none").view(line.shape)

    @torch.no_grad()
    def sample_codes(self, count: int, rng: np.random.Generator) -> Tensor:
        """(count, rows, columns), drawn from the prior itself, with no temperature or cut-off."""
        columns, places, state = self.grid[1], self.places.weight, None
        uniforms = torch.from_numpy(rng.random((count, len(places)))).to(places)
        written = [torch.full((count,), self.outside, device=places.device)] * columns
        for place, uniform in zip(places, uniforms.T, strict=True):
            output, state = self.gru((self.before(written[-1]) + self.above(written[-columns]) + place)[:, None], state)
            cumulative = self.head(output[:, 0]).softmax(dim=1).cumsum(dim=1)
            written.append((cumulative[:, :-1] < uniform[:, None]).sum(dim=1))
        return torch.stack(written[columns:], dim=1).view(count, *self.grid)

    @torch.no_grad()
    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> Tensor:
        """New images, in the shape of the training images and with pixels from 0 to 1."""
        rng, (height, width) = np.random.default_rng(seed), self.sides
        sizes = [min(_IMAGES_AT_ONCE, count - start) for start in range(0, count, _IMAGES_AT_ONCE)]
        images = torch.cat([self.autoencoder.decode(self.sample_codes(size, rng)) for size in sizes])
        return images[..., :height, :width].clamp(0, 1)


def _trained(folder: Path, channels: int) -> Autoencoder:
    run = load(folder)
    network = run.model if isinstance(run, Run) else None
    if not isinstance(network, Autoencoder) or network.quantizer is None:
        problem = f"{folder} holds no vq-autoencoder with a quantizer. Name the folder of a run of papers/vq-spectrum."
        raise SettingError("model.autoencoder", problem)
    if network.channels != channels:
        problem = f"{folder} was trained on images of {network.channels} channels, and these have {channels}."
        raise SettingError("model.autoencoder", f"{problem} Train the autoencoder on images like these.")
    return network.requires_grad_(False)
