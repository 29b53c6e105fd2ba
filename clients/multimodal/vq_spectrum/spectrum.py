"""How many directions a codebook uses, and the penalties that make it use more."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize


def overlap(codebook: Tensor) -> Tensor:
    """R: the mean square of the off-diagonal entries of ĈᵀĈ, where Ĉ is the K x D codebook with unit rows."""
    unit = normalize(_widened(codebook), dim=1)
    with torch.autocast(codebook.device.type, enabled=False):
        return _mean_off_diagonal((unit.T @ unit).square())


def correlation(codebook: Tensor) -> Tensor:
    """The baseline: the mean squared correlation between two of the codebook's columns."""
    values = _widened(codebook)
    unit = normalize(values - values.mean(dim=0), dim=0)
    with torch.autocast(codebook.device.type, enabled=False):
        return _mean_off_diagonal((unit.T @ unit).square())


def spectrum_penalty(codebook: Tensor) -> Tensor:
    """The penalty against a codebook's collapse into a few directions (Zhang et al. 2026).

    It is the mean squared off-diagonal entry of ĈᵀĈ, where Ĉ is the codebook with unit rows. It grows with (K / D)², so
    tune its weight in your loss.

    Args:
        codebook: A tensor of shape (K, D), with one row per code.

    Raises:
        ValueError: If gradients are enabled but the codebook requires none, so that the penalty would do nothing.

    Examples:
        >>> import torch
        >>> from fedsim.clients.multimodal.vq_spectrum import spectrum_penalty
        >>> spread, collapsed = torch.eye(2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
        >>> [round(spectrum_penalty(codebook).item(), 3) for codebook in (spread, collapsed)]
        [0.0, 1.0]
    """
    if torch.is_grad_enabled() and not codebook.requires_grad:
        raise ValueError(
            "the codebook takes no gradient, like one updated by a moving average, so the penalty would do nothing. "
            "Learn the codebook by gradient or, only to measure it, call this under torch.no_grad()"
        )
    return overlap(codebook)


def _widened(codebook: Tensor) -> Tensor:
    """Check a codebook's shape, and convert it to at least float32, since half precision would overflow."""
    if codebook.ndim != 2 or codebook.shape[1] < 2:
        raise ValueError(
            f"a codebook has a row for each code and at least 2 columns, not shape {tuple(codebook.shape)}"
        )
    return codebook.to(torch.promote_types(codebook.dtype, torch.float32))


def _mean_off_diagonal(matrix: Tensor) -> Tensor:
    size = len(matrix)
    return (matrix * (1 - torch.eye(size, device=matrix.device))).sum() / (size * (size - 1))


@dataclass(frozen=True)
class Spectrum:
    """The singular values of some centred vectors, which show how many directions they span.

    Args:
        values: The singular values, largest first. `Spectrum.of` computes them.

    Examples:
        >>> from fedsim.clients.multimodal.vq_spectrum import Spectrum
        >>> spectrum = Spectrum.of([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])
        >>> round(spectrum.effective_rank, 2), spectrum.directions(0.99)
        (2.0, 2)
    """

    values: Tensor

    @classmethod
    def of(cls, vectors: Any) -> "Spectrum":
        """The spectrum of a matrix with one vector per row, after subtracting the mean vector."""
        rows = _widened(torch.as_tensor(vectors).detach().cpu()).double()
        rows = rows - rows[0]  # so that equal rows give exact zeros, which their rounded mean would not
        return cls(torch.linalg.svdvals(rows - rows.mean(dim=0)))

    @property
    def effective_rank(self) -> float:
        """The exponential of the entropy of the normalised values. It is 0 if all the vectors are equal."""
        total = self.values.sum()
        return float(torch.special.entr(self.values / total).sum().exp()) if total else 0.0

    @property
    def variance_held(self) -> Tensor:
        """The share of the variance in the first 1, 2, ... directions."""
        sums = self.values.square().cumsum(dim=0)
        return sums / sums[-1] if sums[-1] else sums

    def directions(self, share: float) -> int:
        """How many directions hold this share of the variance."""
        return int((self.variance_held < share - 1e-12).sum()) + 1 if self.values.any() else 0

    def figures(self) -> dict[str, float]:
        """The metrics `effective_rank`, `directions_90` and `directions_99`, by name."""
        counts = {"directions_90": self.directions(0.9), "directions_99": self.directions(0.99)}
        return {"effective_rank": self.effective_rank} | counts
