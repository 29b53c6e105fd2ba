"""When a run is evaluated, and what follows from that: stopping early, divergence, and the choice of the model."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from fedsim.common.errors import Diverged, RunError, SettingError, Untrained
from fedsim.core import hooks
from fedsim.core.round import Request, Round
from fedsim.core.spec import MethodSpec
from fedsim.engine.divergence import SUSPECT_LOSS, DivergenceCheck
from fedsim.engine.evaluation import Evaluation, evaluate
from fedsim.engine.scheduler import Record, Scheduler
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime
from fedsim.scenario.schema import Settings
from fedsim.store.checkpoint import BEST_ROUND, DIVERGED_ROUND, ClientStates, ServerState

logger = logging.getLogger("fedsim")

WATCHED = "validation_loss"
_PATIENCE = 10
_LARGE_POPULATION = 10_000


class Evaluator:
    def __init__(self, federation: Federation, runtime: Runtime, scheduler: Scheduler, states: ClientStates) -> None:
        self._federation, self._settings, self._runtime = federation, federation.settings, runtime
        self._scheduler, self._states = scheduler, states
        self._divergence = DivergenceCheck(federation, runtime)
        self._latest: Evaluation | None = None
        self._has_advised = False
        self._started = time.perf_counter()

    def begin(self, state: ServerState) -> Round:
        """The round after `state`, which knows whether it will be evaluated."""
        round = self._federation.start.at(state.round + 1, state.weights)
        round.is_evaluated = self._is_due(round.number) or round.number == self._settings.rounds
        return round

    @contextmanager
    def recording_divergence(self, state: ServerState, request: Request) -> Iterator[None]:
        """Nothing finite can follow a diverged update. Where that is a result, the run ends with the model it had."""
        try:
            yield
        except Diverged:
            if self._settings.evaluate.divergence != "record":
                raise
            self._states.withdraw(request.instructions)
            request.round.metrics[DIVERGED_ROUND] = state.metrics.get(DIVERGED_ROUND, request.round.number)
            request.round.stop()

    def run_if_due(self, state: ServerState, round: Round, record: Record) -> tuple[ServerState, Record]:
        """The state and the line with which a round ends."""
        if (loss := record["train_loss"]) is not None:
            seen = state.train_losses or {"first": loss, "highest": loss}
            state = replace(state, train_losses=seen | {"highest": max(seen["highest"], loss), "last": loss})
            if loss > SUSPECT_LOSS:
                state = self._judged(state, self._divergence.after_round)
        record = (
            {"round": round.number, "seconds": (now := time.perf_counter()) - self._started} | record | round.metrics
        )
        is_last = state.stopped or round.number == self._settings.rounds
        if is_last or round.is_evaluated:
            self._latest = latest = self._evaluate(state)
            record |= latest.headline | latest.over_clients
            if self._settings.evaluate.every == 1 and not is_last:
                self._advise(time.perf_counter() - now, record["seconds"])
            # An extra evaluation after the last round is left out, because a longer run would not have had it.
            if self._is_due(round.number) and self._settings.evaluate.watches_validation:
                state = watch_validation(state, self._watched_loss(latest), self._settings)
        self._started = time.perf_counter()  # a checkpoint counts towards the round that follows it
        return state, record

    def choose_model(self, state: ServerState) -> ServerState:
        """The state in which the run ends, from that after its last round."""
        self._latest = latest = self._latest or self._evaluate(state)
        state = self._judged(state, partial(self._divergence.at_end, metrics=latest.headline))
        if state.awaits_update and DIVERGED_ROUND not in state.metrics:
            raise Untrained(
                "no round applied an update, so the model is untrained. Check that the strategy's `aggregate` returns "
                "a change, and that a round has as many replies as it needs. To only evaluate, set train.lr to 0."
            )
        if state.best:
            return with_best_model(state, latest.headline.get(WATCHED))
        if self._settings.evaluate.watches_validation and not state.stopped:
            logger.warning("There is no %s to choose a model by, so the last one is kept.", WATCHED)
        return state

    def conclude(self, state: ServerState) -> Evaluation:
        """The final model's evaluation, with a row for each client."""
        strategy, last = self._federation.strategy, self._federation.round(state.round, state.weights)
        with self._scheduler.asking(last), hooks.calling(strategy, "conclude", last):
            strategy.conclude(last, last.ask)
        for transform in self._federation.transforms:
            with hooks.calling(transform, "conclude", last):
                transform.conclude(last)
        # The answers to a query may add to the clients' rows.
        known = None if self._scheduler.traffic or state.last_weights else self._latest
        if known is None or not known.clients:
            known = self._evaluate(state, each_client=True, known=known)
        return replace(
            known, headline=known.headline | last.metrics, clients=known.clients | self._scheduler.describe()
        )

    def _is_due(self, number: int) -> bool:
        every = self._settings.evaluate.every
        return every > 0 and number % every == 0

    def _evaluate(self, state: ServerState, each_client: bool = False, known: Evaluation | None = None) -> Evaluation:
        round, spec = self._federation.round(state.round, state.weights), self._federation.spec
        if spec.personalised and "instruct_personalising" in spec.strategy_traits:
            self._personalise(round)
        return evaluate(self._federation, self._runtime, round, each_client, known)

    def _personalise(self, round: Round) -> None:
        """Like an evaluation, it reaches every client and costs neither traffic nor simulated time."""
        request = hooks.plan_personalising(self._federation.strategy, round, round.clients)
        self._states.withdraw(request.collect(self._runtime.send(request), quorum=0).dropped)

    def _watched_loss(self, evaluation: Evaluation) -> float | None:
        """Only a scenario that chose both its patience and its validation rows is held to them."""
        is_stated = self._settings.evaluate.patience and "evaluate.patience" in self._federation.stated
        if is_stated and not self._settings.data.validation_min_rows and WATCHED not in evaluation.headline:
            raise RunError(
                f"evaluate.patience watches {WATCHED}, which the client does not report. Remove it or, if there are "
                "too few validation rows, raise data.validation."
            )
        return evaluation.headline.get(WATCHED)

    def _judged(self, state: ServerState, check: Callable[[ServerState], None]) -> ServerState:
        """A check for divergence ends the run, unless the scenario takes divergence as a result."""
        try:
            if DIVERGED_ROUND not in state.metrics:
                check(state)
        except Diverged:
            if self._settings.evaluate.divergence != "record":
                raise
            return replace(state, metrics=state.metrics | {DIVERGED_ROUND: state.round})
        return state

    def _advise(self, evaluating: float, training: float) -> None:
        """The time of an evaluation grows with the population, and the time of a round does not."""
        clients = len(self._federation.data.clients)
        is_sampled = clients >= _LARGE_POPULATION and clients >= 10 * int(self._settings.clients_per_round)
        if is_sampled and evaluating > 4 * training and not self._has_advised:
            self._has_advised = True
            message = "An evaluation takes %.2g s, and a round %.2g s. To save time, raise evaluate.every."
            logger.info(message, evaluating, training)


def resolve_selection(settings: Settings, spec: MethodSpec, has_default_rounds: bool) -> None:
    """Fill in `evaluate.keep` and `evaluate.patience`. The data's loader then holds out the rows that they need."""
    evaluate = settings.evaluate
    # The clients' own models, and a method's other results, cannot go back to an earlier round.
    is_one_model = spec.is_one_model
    if evaluate.keep == "best" and not is_one_model:
        logger.warning("evaluate.keep is best, but this method can only keep its clients' last models.")
        evaluate.keep = "last"
    if spec.most_rounds and has_default_rounds and _can_validate(settings, spec):
        evaluate.patience = evaluate.patience or _PATIENCE
        if "rounds" not in settings.model_fields_set:  # a resumed run may state them
            settings.rounds = spec.most_rounds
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
