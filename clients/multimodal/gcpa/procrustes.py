"""The linear maps: preparing a space, generalized Procrustes analysis (GPA), and generalized CCA."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_TINY = 1e-8
_ROUNDING = 1e-6
"""A direction with less than this share of the widest one's spread holds only rounding errors."""


@dataclass(frozen=True)
class Map:
    """The map from one encoder's space into the universe: x -> ((x - mean) axesᵀ / spreads) rotation."""

    mean: Tensor
    axes: Tensor
    spreads: Tensor
    rotation: Tensor

    @classmethod
    def prepare(cls, embeddings: Tensor, width: int) -> "Map":
        """PCA and standardising. The authors spare the narrowest space its PCA; here all are treated alike."""
        from sklearn.decomposition import PCA

        rows, columns = embeddings.shape
        if width >= rows or width > columns:
            raise ValueError(f"{rows} rows of {columns} numbers cannot fill {width} directions")
        if (embeddings == embeddings[0]).all():
            raise ValueError("every item has the same embedding")
        fitted = PCA(width, svd_solver="covariance_eigh" if rows >= columns else "full").fit(embeddings.numpy())
        mean, axes = torch.from_numpy(fitted.mean_), torch.from_numpy(fitted.components_.copy())
        spreads = ((embeddings - mean) @ axes.T).std(dim=0, correction=0)
        is_real = spreads > _ROUNDING * spreads.max()
        return cls(mean, (axes * is_real[:, None]).contiguous(), spreads + _TINY, torch.eye(width, dtype=axes.dtype))

    def standardised(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) @ self.axes.T / self.spreads

    def __call__(self, embeddings: Tensor) -> Tensor:
        return self.standardised(embeddings) @ self.rotation

    def back(self, vectors: Tensor) -> Tensor:
        """Map vectors from the universe back to the encoder's own space. The rotation must be orthogonal."""
        return (vectors @ self.rotation.T * self.spreads) @ self.axes + self.mean

    def turned(self, rotation: Tensor) -> "Map":
        return replace(self, rotation=rotation.contiguous())


def procrustes(source: Tensor, target: Tensor) -> Tensor:
    """The orthogonal R that minimises ‖source R - target‖. It may reflect."""
    left, _, right = torch.linalg.svd(source.T @ target)
    rotation: Tensor = left @ right
    return rotation


def consensus_of(mapped: Sequence[Tensor]) -> Tensor:
    """The unweighted mean of the encoders' mapped embeddings."""
    return torch.stack(list(mapped)).mean(dim=0)


def residual(mapped: Sequence[Tensor]) -> float:
    """GPA's objective, Σ ‖Z R - U‖², per entry. M unrelated spaces give about 1 - 1 / M."""
    consensus = consensus_of(mapped)
    return sum(float((each - consensus).square().mean()) for each in mapped) / len(mapped)


def relative_change(before: Tensor, after: Tensor) -> float:
    return float((after - before).norm() / before.norm())


def gpa(spaces: Sequence[Tensor], iterations: int = 100, tolerance: float = 1e-8) -> list[Tensor]:
    """A rotation for each space. The consensus starts as the first space, where the authors start at random."""
    consensus, rotations = spaces[0], [torch.eye(space.shape[1], dtype=space.dtype) for space in spaces]
    for _ in range(iterations):
        rotations = [procrustes(space, consensus) for space in spaces]
        before, consensus = consensus, consensus_of([z @ r for z, r in zip(spaces, rotations, strict=True)])
        if relative_change(before, consensus) < tolerance:
            break
    return rotations


def gcca(spaces: Sequence[Tensor], ridge: float | None = None) -> list[Tensor]:
    """A projection for each space: B Φ as the authors have it or, with a `ridge`, the textbook's B S⁻¹ Φ."""
    count, width = len(spaces), spaces[0].shape[1]
    factors = [torch.linalg.svd(space, full_matrices=False) for space in spaces]
    # The left vectors of empty directions are arbitrary, and might agree by chance.
    bases = torch.cat([a * (s > _ROUNDING * s[0]) for a, s, _ in factors], dim=1)
    # With AᵀA = I this has (M - 1) I on its diagonal.
    blocks = count * torch.eye(count * width, dtype=bases.dtype) - bases.T @ bases
    lowest = torch.linalg.eigh(blocks).eigenvectors[:, :width].split(width)
    return [
        (b.T if ridge is None else b.T * s / (s.square() + ridge * s.square().mean()) * len(a) ** 0.5) @ phi
        for (a, s, b), phi in zip(factors, lowest, strict=True)
    ]
