"""The server's side of a run after a whole round."""

from dataclasses import dataclass, field
from typing import Any

from fedsim.parts import Weights
from fedsim.store.checkpoint import Checkpoint
from fedsim.store.codec import Snapshot

BEST_ROUND, DIVERGED_ROUND = "best_round", "diverged_round"
"""The metrics that the engine itself adds to `figures`."""


@dataclass(frozen=True)
class ServerState:
    round: int
    weights: Weights
    strategy: dict[str, Snapshot] = field(default_factory=dict)
    """By attribute."""
    figures: dict[str, float | None] = field(default_factory=dict)
    """The latest of each figure that the strategy has recorded."""
    stopped: bool = False
    best: dict[str, Any] = field(default_factory=dict)
    """The `round`, `loss` and `weights` of the best evaluation on validation rows so far."""
    pacing: dict[str, Any] = field(default_factory=dict)
    """The virtual clock, and the work in flight."""
    last_weights: Weights = field(default_factory=dict)
    """The last round's, where `weights` has gone back to the best."""
    train_losses: dict[str, float] = field(default_factory=dict)
    """The `first`, the `highest` and the `last` of the rounds' mean losses."""
    awaits_update: bool = False
    """Whether no round has yet changed a global model that is there to be trained."""

    def write(self, checkpoint: Checkpoint) -> None:
        checkpoint.write("server", Snapshot.of(dict(vars(self))))

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ServerState":
        stored = checkpoint.read("server").restore()
        strategy = {name: Snapshot.of(value) for name, value in stored["strategy"].items()}
        return cls(**stored | {"strategy": strategy})
