"""Vector quantization with a codebook that is learned by gradient."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

Kind = Literal["simvq", "plain"]
_DISTANCES_AT_ONCE = 2**18


class Quantized(NamedTuple):
    vectors: Tensor
    """The nearest codes, in the shape of the input. Their gradient passes to the input unchanged."""
    commitment: Tensor
    """For each row of the batch, mean((z - sg(q))²) + beta * mean((q - sg(z))²)."""
    codes: Tensor


class Codebook(nn.Module):
    """Calling it gives the K x D codes. Under SimVQ they are B Wᵀ + b, and B is frozen."""

    def __init__(self, start: Tensor, kind: Kind) -> None:
        super().__init__()
        self.base = nn.Parameter(start, requires_grad=kind == "plain")
        self.projection = nn.Linear(start.shape[1], start.shape[1]) if kind == "simvq" else None

    def forward(self) -> Tensor:
        if self.projection is None:
            return self.base
        projected: Tensor = self.projection(self.base.to(self.projection.weight.device))
        return projected


class Quantizer(nn.Module):
    """Replaces each vector along the last axis by the nearest of `codes` learned ones."""

    def __init__(self, codes: int, dimensions: int, kind: Kind = "simvq", beta: float = 0.25) -> None:
        super().__init__()
        if kind not in ("simvq", "plain"):
            raise ValueError(f"kind is simvq or plain, not {kind!r}; a moving average would ignore the penalty")
        self.codebook, self.beta = Codebook(torch.randn(codes, dimensions) / dimensions**0.5, kind), beta

    @torch.no_grad()
    def start_from(self, codes: Tensor) -> None:
        """Make these the codebook's present values."""
        self.codebook.base.copy_(codes)
        if (projection := self.codebook.projection) is not None:
            nn.init.eye_(projection.weight)
            nn.init.zeros_(projection.bias)

    def forward(self, z: Tensor) -> Quantized:
        codebook = self.codebook()
        codes = nearest(z.detach().reshape(-1, z.shape[-1]), codebook.detach()).view(z.shape[:-1])
        q = nn.functional.embedding(codes, codebook)
        errors = (z - q.detach()).square() + self.beta * (q - z.detach()).square()
        return Quantized(z + (q - z).detach(), errors.reshape(len(z), -1).mean(dim=1), codes)


def nearest(vectors: Tensor, codebook: Tensor) -> Tensor:
    """In blocks, so that the distances stay in the cache, and fit in memory for any codebook."""
    lengths = codebook.square().sum(dim=1)
    blocks = vectors.split(max(_DISTANCES_AT_ONCE // len(codebook), 64))
    return torch.cat([torch.addmm(lengths, block, codebook.T, alpha=-2).min(dim=1).indices for block in blocks])
