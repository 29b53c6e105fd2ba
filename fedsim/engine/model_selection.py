"""Choosing a run's model, and when to stop, by the loss on its validation rows."""

import logging
from dataclasses import replace

from fedsim.common.errors import SettingError
from fedsim.core.spec import MethodSpec
from fedsim.scenario.schema import Settings
from fedsim.store.checkpoint import BEST_ROUND, ServerState

logger = logging.getLogger("fedsim")

WATCHED = "validation_loss"
_PATIENCE = 10


def resolve_selection(settings: Settings, spec: MethodSpec, has_default_rounds: bool) -> None:
    """Fill in `evaluate.keep` and `evaluate.patience`. The data's loader then holds out the rows that they need."""
    evaluate = settings.evaluate
    # The clients' own models, and a method's other results, cannot go back to an earlier round.
    is_one_model = spec.is_one_model
    if evaluate.keep == "best" and not is_one_model:
        logger.warning("evaluate.keep is best, but this method can only keep its clients' last models.")
        evaluate.keep = "last"
    if evaluate.keep:
        return
    if evaluate.patience:
        evaluate.keep = "best" if is_one_model else "last"
    elif has_default_rounds and _can_validate(settings, spec):
        if is_one_model and not spec.strategy_outputs:
            evaluate.keep = "best"
        else:
            evaluate.patience = _PATIENCE


def _can_validate(settings: Settings, spec: MethodSpec) -> bool:
    """Under differential privacy, exact losses would choose the model outside epsilon."""
    data = settings.data
    is_declined = ("validation" in data.model_fields_set and not data.validation) or not settings.evaluate.every
    has_usual_loss = data.task != "none" and not (spec.as_written or "score" in spec.client_hooks)
    return has_usual_loss and not is_declined and not settings.privacy_level


def require_validation_rows(settings: Settings, rows: int) -> None:
    if settings.evaluate.watches_validation and not (rows or settings.data.validation):
        raise SettingError(settings.evaluate.watching_key, "it needs validation rows. Set data.validation above 0.")


def watch_validation(state: ServerState, loss: float | None, settings: Settings) -> ServerState:
    """The state after an evaluation. It is stopped once the loss has not fallen for `evaluate.patience` of them."""
    evaluate, best = settings.evaluate, state.best
    if loss is not None and (not best or loss < best["loss"]):
        weights = state.weights if evaluate.keep == "best" else {}
        return replace(state, best={"round": state.round, "loss": loss, "weights": weights})
    if best and evaluate.patience and state.round - best["round"] >= evaluate.patience * evaluate.every:
        return replace(state, stopped=True)
    return state


def with_best_model(state: ServerState, last_loss: float | None) -> ServerState:
    """The state in which a run ends. The last round competes too, even if no evaluation was due after it."""
    best = state.best
    if last_loss is not None and last_loss <= best["loss"]:
        return replace(state, metrics=state.metrics | {BEST_ROUND: state.round})
    chosen = replace(state, metrics=state.metrics | {BEST_ROUND: best["round"]})
    return replace(chosen, weights=best["weights"], last_weights=state.weights) if best["weights"] else chosen


def with_last_model(state: ServerState) -> ServerState:
    """It undoes `with_best_model`, so that an extended run equals one that was as long from the start."""
    if not state.best:
        return state
    metrics = {name: value for name, value in state.metrics.items() if name != BEST_ROUND}
    return replace(state, weights=state.last_weights or state.weights, last_weights={}, metrics=metrics)
