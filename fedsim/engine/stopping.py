"""Early stopping on the validation rows."""

from dataclasses import replace

from fedsim.errors import RunError
from fedsim.store.server_state import ServerState

WATCHED = "validation_loss"


def watch_validation(
    state: ServerState, figures: dict[str, float | None], patience_rounds: int, can_go_back: bool
) -> ServerState:
    """The state after an evaluation. It is stopped, with the best weights, once the loss has stopped falling.

    A personalised method cannot go back, because its clients' states have moved on.
    """
    if WATCHED not in figures:
        raise RunError(
            f"evaluate.patience watches {WATCHED}, which the client does not report. Remove it or, if real sites "
            "withhold it for too few rows, raise data.validation."
        )
    loss, best = figures[WATCHED], state.best
    if loss is not None and (not best or loss < best["loss"]):
        return replace(
            state, best={"round": state.round, "loss": loss, "weights": state.weights if can_go_back else {}}
        )
    if not best or state.round - best["round"] < patience_rounds:
        return state
    recorded = state.figures | {"best_round": best["round"]}
    return replace(state, weights=best["weights"] or state.weights, figures=recorded, stopped=True, best={})
