"""Vector quantization with a codebook that is learned by gradient."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

Kind = Literal["simvq", "plain", "ibq"]
_DISTANCES_AT_ONCE = 2**18
_ENTROPY_WEIGHT, _ENTROPY_TEMPERATURE = 0.05, 0.01
_LOWEST_LOGIT = -30.0
"""The lowest logit relative to the largest. Lower ones give slow subnormal floats, and a logarithm of 0."""


class Quantized(NamedTuple):
    vectors: Tensor
    """The chosen codes, in the shape of the input. Except under IBQ, their gradient passes to the input unchanged."""
    commitment: Tensor
    """For each row of the batch, mean((z - sg(q))²) + beta * mean((q - sg(z))²).
    IBQ adds mean((vectors - z)²), and the whole batch's entropy term."""
    codes: Tensor


class Codebook(nn.Module):
    """Calling it gives the K x D codes. Under SimVQ they are B Wᵀ + b, and B is frozen."""

    def __init__(self, start: Tensor, kind: Kind) -> None:
        super().__init__()
        self.base = nn.Parameter(start, requires_grad=kind != "simvq")
        self.projection = nn.Linear(start.shape[1], start.shape[1]) if kind == "simvq" else None

    def forward(self) -> Tensor:
        if self.projection is None:
            return self.base
        projected: Tensor = self.projection(self.base.to(self.projection.weight.device))
        return projected


class Quantizer(nn.Module):
    """A vector quantizer whose codebook is learned by gradient.

    It replaces each vector along the last axis by a code. `quantizer.codebook()` returns the codes as a matrix.

    Args:
        codes: The number of codes, K.
        dimensions: The length of a code, D.
        kind: `plain` takes the nearest code. `simvq` does too, but learns a linear map of frozen codes. `ibq` (Shi et
            al. 2025) takes the largest inner product, and passes the gradient to every code through a softmax.
        beta: The weight of the loss that pulls codes towards their inputs.

    Examples:
        >>> import torch
        >>> from fedsim.clients.multimodal.vq_spectrum import Quantizer
        >>> quantizer = Quantizer(codes=2, dimensions=2)
        >>> quantizer.start_from(torch.eye(2))
        >>> quantizer(torch.tensor([[0.1, 0.9], [0.8, 0.0]])).codes.tolist()
        [1, 0]
    """

    def __init__(self, codes: int, dimensions: int, kind: Kind = "simvq", beta: float = 0.25) -> None:
        super().__init__()
        if kind not in get_args(Kind):
            raise ValueError(f"kind is simvq, plain or ibq, not {kind!r}; a moving average would ignore the penalty")
        self.codebook, self.beta = Codebook(torch.randn(codes, dimensions) / dimensions**0.5, kind), beta
        self._choose, self._pass = (largest_product, _through_softmax) if kind == "ibq" else (nearest, _straight)

    @torch.no_grad()
    def start_from(self, codes: Tensor) -> None:
        """Set the codebook to these codes, which have shape (K, D)."""
        self.codebook.base.copy_(codes)
        if (projection := self.codebook.projection) is not None:
            nn.init.eye_(projection.weight)
            nn.init.zeros_(projection.bias)

    def choose(self, z: Tensor) -> Tensor:
        """The index of the code for each vector along the last axis of `z`."""
        return self._choose(z.detach().reshape(-1, z.shape[-1]), self.codebook().detach()).view(z.shape[:-1])

    def forward(self, z: Tensor) -> Quantized:
        """Quantise the vectors along the last axis of `z`.

        Returns:
            The chosen codes as `vectors`, each row's `commitment` loss, and the codes' indices as `codes`.
        """
        codebook, codes = self.codebook(), self.choose(z)
        q = nn.functional.embedding(codes, codebook)
        errors = (z - q.detach()).square() + self.beta * (q - z.detach()).square()
        vectors, further = self._pass(z, q, codebook)
        return Quantized(vectors, (errors + further).reshape(len(z), -1).mean(dim=1), codes)


def _straight(z: Tensor, q: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor | float]:
    """The straight-through estimator: the decoder's input, and no further loss."""
    return z + (q - z).detach(), 0.0


def _through_softmax(z: Tensor, q: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor | float]:
    logits = z @ codebook.T
    # The value and the gradient of (one-hot + softmax - sg(softmax)) @ codebook, without the one-hot matrix.
    expected = logits.softmax(dim=-1) @ codebook.detach()
    vectors = q + (expected - expected.detach())
    return vectors, (vectors - z).square() + _ENTROPY_WEIGHT * entropy_gap(logits / _ENTROPY_TEMPERATURE)


def entropy_gap(logits: Tensor) -> Tensor:
    """The mean entropy of a vector's choice, less the entropy of the mean choice. Without it IBQ keeps a few codes."""
    below = logits - logits.detach().amax(dim=-1, keepdim=True)
    logs = below.clamp(min=_LOWEST_LOGIT).log_softmax(dim=-1).reshape(-1, logits.shape[-1])
    chances = logs.exp()
    shares = chances.mean(dim=0)
    return (shares * shares.log()).sum() - (chances * logs).sum(dim=1).mean()


def largest_product(vectors: Tensor, codebook: Tensor) -> Tensor:
    return torch.cat([(block @ codebook.T).max(dim=1).indices for block in _in_blocks(vectors, codebook)])


def nearest(vectors: Tensor, codebook: Tensor) -> Tensor:
    lengths, blocks = codebook.square().sum(dim=1), _in_blocks(vectors, codebook)
    return torch.cat([torch.addmm(lengths, block, codebook.T, alpha=-2).min(dim=1).indices for block in blocks])


def _in_blocks(vectors: Tensor, codebook: Tensor) -> tuple[Tensor, ...]:
    """Split vectors into blocks whose distances stay in the cache, and fit in memory for any codebook."""
    blocks: tuple[Tensor, ...] = vectors.split(max(_DISTANCES_AT_ONCE // len(codebook), 64))
    return blocks
