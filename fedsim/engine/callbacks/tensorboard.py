"""Metrics for TensorBoard."""

from pathlib import Path
from typing import Any

from fedsim.engine.callbacks.callback import Callback, numbers_in, require_extra


class TensorBoard(Callback):
    """Writes to the run folder, so `tensorboard --logdir runs` shows every run."""

    def __init__(self) -> None:
        require_extra("tensorboard")

    def started(self, path: Path, settings: dict[str, Any], rounds_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A killed run may have logged rounds that its checkpoint lacks, and that are now done again.
        self._writer = SummaryWriter(str(path / "tensorboard"), purge_step=rounds_done + 1)

    def round_ended(self, record: dict[str, Any]) -> None:
        for name, value in numbers_in(record).items():
            self._writer.add_scalar(name, value, record["round"])

    def ended(self, status: str, metrics: dict[str, Any]) -> None:
        self._writer.close()
