"""A small convolutional autoencoder around a quantizer."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from fedsim import INPUT
from fedsim.clients.multimodal.vq_spectrum.files import MAX_DIMENSIONS, read_codebook
from fedsim.clients.multimodal.vq_spectrum.quantizer import Kind, Quantizer
from fedsim.toolkit.training import image_shape

_STRIDE = 4


class Autoencoder(nn.Module):
    """An autoencoder with one code per 4 x 4 pixels. It takes images of any size, with pixels from 0 to 1."""

    def __init__(
        self,
        shape: tuple[int, ...],
        quantizer: Annotated[
            Literal[Kind, "none"],
            Field(description="`simvq` learns a linear map of frozen codes. `ibq` learns all codes through a softmax."),
        ] = "simvq",
        codes: Annotated[int, Field(ge=2, le=2**20, description="K, the codebook's rows.")] = 1024,
        dimensions: Annotated[int, Field(ge=2, le=MAX_DIMENSIONS, description="D, the length of a code.")] = 32,
        width: Annotated[int, Field(ge=1, le=2048, description="The channels of the convolutions.")] = 32,
        beta: Annotated[float, Field(ge=0, description="The weight of the codes' pull to the encoder.")] = 0.25,
        codebook: Annotated[
            Path | None, INPUT, Field(description="A .safetensors or .npy file to start from. It sets K and D.")
        ] = None,
        tensor: Annotated[str | None, Field(description="The codebook's name, in a file of several.")] = None,
    ) -> None:
        super().__init__()
        channels = image_shape(shape, "vq-autoencoder")[0]
        start = None if codebook is None else read_codebook(codebook, tensor)
        if start is not None:
            codes, dimensions = start.shape
        self.channels, self.codes = channels, codes
        self.encoder = nn.Sequential(
            nn.Conv2d(channels, width, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(width, dimensions, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(dimensions, width, 1),
            nn.ReLU(),
            nn.ConvTranspose2d(width, width, 4, 2, 1),
            nn.ReLU(),
            nn.ConvTranspose2d(width, channels, 4, 2, 1),
        )
        # Last, so that every kind of quantizer starts between the same encoder and decoder.
        self.quantizer = None if quantizer == "none" else Quantizer(codes, dimensions, quantizer, beta)
        if self.quantizer and start is not None:
            self.quantizer.start_from(start)

    @staticmethod
    def grid(height: int, width: int) -> tuple[int, int]:
        """The rows and columns of codes for an image."""
        return math.ceil(height / _STRIDE), math.ceil(width / _STRIDE)

    def latents(self, images: Tensor) -> Tensor:
        """(images, rows, columns, D), before quantization."""
        padding = (0, -images.shape[3] % _STRIDE, 0, -images.shape[2] % _STRIDE)
        z: Tensor = self.encoder(nn.functional.pad(2 * images - 1, padding))
        return z.permute(0, 2, 3, 1)

    def encode(self, images: Tensor) -> Tensor:
        """The indices of the images' codes, with shape (images, rows, columns)."""
        return self._quantizer().choose(self.latents(images))

    def decode(self, codes: Tensor) -> Tensor:
        """Decode indices of codes into images, whose sides are multiples of 4."""
        return self._pixels(self._quantizer().codebook()[codes])

    def forward(self, images: Tensor) -> Tensor:
        z = self.latents(images)
        return self._pixels(self.quantizer(z).vectors if self.quantizer else z)[
            ..., : images.shape[2], : images.shape[3]
        ]

    def _pixels(self, vectors: Tensor) -> Tensor:
        centred: Tensor = self.decoder(vectors.permute(0, 3, 1, 2))
        return (centred + 1) / 2

    def _quantizer(self) -> Quantizer:
        if self.quantizer is None:
            raise ValueError("this autoencoder has no quantizer, and so no codes")
        return self.quantizer
