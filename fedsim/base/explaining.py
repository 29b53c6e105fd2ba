"""What `fedsim predict --explain` hands to a strategy."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor


@dataclass(frozen=True)
class NewRows:
    x: Tensor
    outputs: Tensor
    """The model's, for each row."""
    texts: dict[str, list[str]]
    """Each text column as written."""
    top: int
    """How many features to give for a row."""
    client: str | None
    """Whose model made the predictions, or None for the global one."""
    folder: Path
    """The run folder, which holds the strategy's `outputs`."""
