"""Telling that a run has diverged, by comparing its loss with that of the model which it began with."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from fedsim.base.scoring import PREFIXES, row_losses
from fedsim.engine.evaluation import Figures, score_at_sites
from fedsim.engine.federation import Federation
from fedsim.errors import Diverged
from fedsim.parts import Weights
from fedsim.randomness import keyed_globals
from fedsim.runtimes.sites import Dispatch
from fedsim.store.server_state import ServerState

_GROWTH_AT_THE_END, _GROWTH_IN_ANY_ROUND = 10, 1000
_LEAST_START = 0.5
"""About the loss of guessing. A model that began far better than that has not diverged if it falls back to it."""
_SAMPLE = 2000
_LARGE_INPUT = 10


def with_training_loss(state: ServerState, loss: float | None) -> ServerState:
    if loss is None:
        return state
    seen = state.train_losses or {"first": loss, "highest": loss}
    return replace(state, train_losses=seen | {"highest": max(seen["highest"], loss), "last": loss})


def _held_out_losses(metrics: Figures) -> list[float]:
    """A metric that is not finite is None, and counts here as infinite."""
    losses = [metrics[name] for prefix in PREFIXES if (name := f"{prefix}loss") in metrics]
    return [math.inf if loss is None else loss for loss in losses]


class DivergenceCheck:
    """A model is scored only once a loss looks high, so a sound run pays nothing for this."""

    def __init__(self, federation: Federation, dispatch: Dispatch) -> None:
        self._federation, self._dispatch = federation, dispatch
        client = federation.client
        self._is_private = federation.settings.privacy_level is not None
        self._has_task_loss = bool(client.model.parameters) and not (
            client.as_written or client.model.preparation.task == "none"
        )
        self._trains_on_task_loss = self._has_task_loss and not client.overrides("loss", "work")

    def after_round(self, state: ServerState) -> None:
        """Stop a hopeless run early, unless an exact loss would then decide the length of a private run.

        A client with its own `work` may know the cause better, so it gets the time to say it.
        """
        if not (self._is_private or self._federation.client.overrides("work")):
            self._check_training_loss(state)

    def _check_training_loss(self, state: ServerState) -> None:
        loss = state.train_losses.get("last", 0.0)
        if loss > _GROWTH_IN_ANY_ROUND * _LEAST_START:
            start = self._start_of_training(state)
            if loss > _GROWTH_IN_ANY_ROUND * max(start, _LEAST_START):
                raise self._error(state, start, loss)

    def at_end(self, state: ServerState, metrics: Figures) -> None:
        """`metrics` are those of the last round's model."""
        self._check_training_loss(state)
        highest = state.train_losses.get("highest", 0.0) if self._trains_on_task_loss else 0.0
        is_high = max([highest, *_held_out_losses(metrics)]) > _GROWTH_AT_THE_END * _LEAST_START
        if not self._has_task_loss or not is_high or (start := self._start) is None:
            return
        if state.weights and not self._federation.is_personalised:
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
        """On training rows where those may be read: an odd test row or an overfit model is no divergence."""
        federation = self._federation
        if federation.partition.is_remote:
            metrics = score_at_sites(federation, self._dispatch, federation.round(number, weights)).headline
            return min(_held_out_losses(metrics), default=None)
        data = federation.partition.dataset
        rows = (data.test or data.validation) if federation.settings.privacy_level == "example" else data.train
        if not rows:
            return None
        with keyed_globals(federation.settings.seed, "score", round=number):
            sample = rows.take(torch.arange(0, len(rows), len(rows) // _SAMPLE + 1))
            return float(row_losses(federation.client, weights, sample).mean())

    def _error(self, state: ServerState, start: float, loss: float) -> Diverged:
        return Diverged(
            f"round {state.round}: training has diverged. The loss began at {start:.3g} and rose to {loss:.3g}. "
            f"{self._likely_fix()}"
        )

    def _likely_fix(self) -> str:
        federation = self._federation
        settings, data = federation.settings, federation.partition.dataset
        fixes = [f"Lower train.lr from {settings.train.lr:g}"]
        if settings.server:
            fixes.append("lower server.lr")
        elif federation.strategy.has_server_step:
            fixes.append("lower the strategy's own rate")
        if self._is_private:
            fixes.append("lower privacy.clip, which scales the noise")
        x = data.train.x[:_SAMPLE]
        if settings.data.normalize is False and x.is_floating_point() and x.abs().max() > _LARGE_INPUT:
            fixes.append("scale the inputs with data.normalize: true")
        return f"{', or '.join(fixes)}."
