"""When a run is evaluated, and what follows from that: stopping early, divergence, and the choice of the model."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from fedsim.common.errors import Diverged, RunError, Untrained
from fedsim.core import hooks
from fedsim.core.round import Op, Request, Round
from fedsim.engine.divergence import SUSPECT_LOSS, DivergenceCheck
from fedsim.engine.evaluation import Evaluation, evaluate
from fedsim.engine.model_selection import WATCHED, watch_validation, with_best_model
from fedsim.engine.scheduler import Record, Scheduler
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime
from fedsim.store.checkpoint import DIVERGED_ROUND, ClientStates, ServerState

logger = logging.getLogger("fedsim")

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
        strategy = self._federation.strategy
        with hooks.calling(strategy, "instruct_personalising", round):
            asked = ((client, strategy.instruct_personalising(round, client)) for client in round.clients)
            instructions = {client: hooks.checked(parts) for client, parts in asked if parts is not None}
        request = Request(Op.PERSONALISE, round, instructions, {})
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
        """An evaluation costs by the test rows, which grow with the population while a round does not."""
        clients = len(self._federation.data.clients)
        is_sampled = clients >= _LARGE_POPULATION and clients >= 10 * int(self._settings.clients_per_round)
        if is_sampled and evaluating > 4 * training and not self._has_advised:
            self._has_advised = True
            message = "An evaluation takes %.2g s, and a round %.2g s. To save time, raise evaluate.every."
            logger.info(message, evaluating, training)
