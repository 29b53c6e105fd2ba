"""Bounding what one client can add to a sum."""

from torch import Tensor


def clip_rows(rows: Tensor, clip: float) -> Tensor:
    """Each row, shortened to the L2 norm `clip` if it is longer."""
    # Dividing first keeps the squares of huge values finite.
    largest = rows.abs().amax(dim=-1, keepdim=True).clamp(min=1e-300)
    directions = rows / largest
    return directions * largest.minimum(clip / directions.norm(dim=-1, keepdim=True).clamp(min=1))
