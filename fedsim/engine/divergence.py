"""Telling that a run has diverged, by comparing its loss with that of the model which it began with."""

import math
from functools import cached_property

from fedsim.common.errors import Diverged
from fedsim.common.parts import Weights
from fedsim.core.round import Metrics
from fedsim.core.scores import PREFIXES
from fedsim.engine.evaluation import score_globally
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime
from fedsim.store.checkpoint import ServerState

_GROWTH_AT_THE_END, _GROWTH_IN_ANY_ROUND = 10, 1000
_LEAST_START = 0.5
"""About the loss of guessing. A model that began far better than that has not diverged if it falls back to it."""
SUSPECT_LOSS = _GROWTH_IN_ANY_ROUND * _LEAST_START
_LARGE_INPUT = 10


def _held_out_losses(metrics: Metrics) -> list[float]:
    """A metric that is not finite is None, and counts here as infinite."""
    losses = [metrics[name] for prefix in PREFIXES if (name := f"{prefix}loss") in metrics]
    return [math.inf if loss is None else loss for loss in losses]


class DivergenceCheck:
    """A model is scored only once a loss looks high, so a sound run pays nothing for this."""

    def __init__(self, federation: Federation, runtime: Runtime) -> None:
        self._federation, self._runtime = federation, runtime
        client, hooks = federation.client, federation.spec.client_hooks
        self._is_private = federation.settings.privacy_level is not None
        self._has_task_loss = bool(client.model.parameters and client.model.has_loss_in_evaluation) and not (
            federation.spec.as_written or client.model.preparation.task == "none"
        )
        self._trains_on_task_loss = self._has_task_loss and hooks.isdisjoint({"loss", "work"})

    def after_round(self, state: ServerState) -> None:
        """Stop a hopeless run early, unless an exact loss would then decide the length of a private run.

        A client with its own `work` may know the cause better, so it gets the time to say it.
        """
        if not (self._is_private or "work" in self._federation.spec.client_hooks):
            self._check_training_loss(state)

    def _check_training_loss(self, state: ServerState) -> None:
        loss = state.train_losses.get("last", 0.0)
        if loss > SUSPECT_LOSS:
            start = self._start_of_training(state)
            if loss > _GROWTH_IN_ANY_ROUND * max(start, _LEAST_START):
                raise self._error(state, start, loss)

    def at_end(self, state: ServerState, metrics: Metrics) -> None:
        """`metrics` are those of the last round's model."""
        self._check_training_loss(state)
        highest = state.train_losses.get("highest", 0.0) if self._trains_on_task_loss else 0.0
        is_high = max([highest, *_held_out_losses(metrics)]) > _GROWTH_AT_THE_END * _LEAST_START
        if not self._has_task_loss or not is_high or (start := self._start) is None:
            return
        if state.weights and not self._federation.spec.personalised:
            end = self._loss_of(state.weights, state.round)
        else:
            end = state.train_losses.get("last") if self._trains_on_task_loss else None
        limit = _GROWTH_AT_THE_END * max(start, _LEAST_START)
        if end is not None and not end <= limit:
            raise self._error(state, start, end)
        # A network that has blown up often collapses to a constant, whose loss is that of guessing.
        if end is not None and highest > limit and end > 0.9 * start:
            raise self._error(state, start, highest)

    def _start_of_training(self, state: ServerState) -> float:
        """A method's own loss can only be compared with itself, as it was in the first round."""
        start = self._start if self._trains_on_task_loss else None
        return abs(state.train_losses["first"]) if start is None else start

    @cached_property
    def _start(self) -> float | None:
        return self._loss_of(self._federation.client.model.initial_weights(), 0)

    def _loss_of(self, weights: Weights, number: int) -> float | None:
        round = self._federation.round(number, weights)
        if (loss := self._runtime.training_loss(round)) is not None:
            return loss
        return min(_held_out_losses(score_globally(self._federation, self._runtime, round).headline), default=None)

    def _error(self, state: ServerState, start: float, loss: float) -> Diverged:
        return Diverged(
            f"round {state.round}: training has diverged. The loss began at {start:.3g} and rose to {loss:.3g}. "
            f"{self._likely_fix()}"
        )

    def _likely_fix(self) -> str:
        federation = self._federation
        settings = federation.settings
        fixes = [f"Lower train.lr from {settings.train.lr:g}"]
        if settings.server:
            fixes.append("lower server.lr")
        elif federation.spec.has_server_step:
            fixes.append("lower the strategy's server learning rate")
        if self._is_private:
            fixes.append("lower privacy.clip, which scales the noise")
        x = federation.data.sample
        if (
            settings.data.normalize is False
            and not federation.data.preparation.form
            and x.is_floating_point()
            and x.abs().max() > _LARGE_INPUT
        ):
            fixes.append("scale the inputs with data.normalize: true")
        return f"{', or '.join(fixes)}."
