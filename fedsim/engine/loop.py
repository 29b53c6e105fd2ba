"""The round loop. It names no method and knows no runtime."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fedsim.base import hooks
from fedsim.engine.asking import Asking
from fedsim.engine.asynchronous import Asynchronous
from fedsim.engine.divergence import DivergenceCheck, with_training_loss
from fedsim.engine.evaluation import Evaluation, evaluate
from fedsim.engine.federation import Federation
from fedsim.engine.journal import Journal, StrategyRecorder
from fedsim.engine.model_selection import WATCHED, watch_validation, with_best_model, with_last_model
from fedsim.engine.pacing import Pacing, Record
from fedsim.engine.personalising import personalise
from fedsim.engine.synchronous import Synchronous
from fedsim.errors import Diverged, RunError, Untrained
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import Round
from fedsim.exchange.spilling import Overflow
from fedsim.exchange.tally import Tally
from fedsim.parts import Weights
from fedsim.randomness import borrowed_globals
from fedsim.runtimes.sites import Dispatch
from fedsim.store.server_state import DIVERGED_ROUND, ServerState

logger = logging.getLogger("fedsim")

_LARGE_POPULATION = 10_000


class RoundLoop:
    def __init__(
        self, federation: Federation, journal: Journal, recorder: StrategyRecorder, on_round: Callable[[Record], None]
    ) -> None:
        self._federation = federation
        self._journal = journal
        self._recorder = recorder
        self._on_round = on_round
        self._pacing = _pacing_of(federation, journal.state)
        self._overflow = Overflow(federation.settings.runtime.update_memory_mb * 1e6, journal.scratch_folder)
        self._records_divergence = federation.settings.evaluate.divergence == "record"
        self._has_advised = False
        self.final = Evaluation({})

    def run(self, dispatch: Dispatch) -> None:
        journal, settings = self._journal, self._federation.settings
        divergence, latest = DivergenceCheck(self._federation, dispatch), None
        journal.state = with_last_model(journal.state)
        started = time.perf_counter()
        while journal.state.round < settings.rounds and not journal.state.stopped:
            round = self._round(journal.state.round + 1, journal.state.weights)
            every = settings.evaluate.every
            is_due = every > 0 and round.number % every == 0
            round.is_evaluated = is_due or round.number == settings.rounds
            state, record = self._advance(round, dispatch)
            state = self._judged(state, divergence.after_round)
            record = {"round": round.number, "seconds": time.perf_counter() - started} | record | round.figures

            is_last = state.stopped or round.number == settings.rounds
            if is_last or is_due:
                evaluating, latest = time.perf_counter(), self._evaluate(state, dispatch)
                record |= latest.headline | latest.over_clients
                if every == 1 and not is_last:
                    self._advise(time.perf_counter() - evaluating, record["seconds"])
                # An extra evaluation after the last round is left out, because a longer run would not have had it.
                if is_due and settings.evaluate.watches_validation:
                    state = watch_validation(state, self._watched_loss(latest), settings)

            started = time.perf_counter()  # a checkpoint counts towards the round that follows it
            journal.close_round(state, record)
            self._on_round(record)
        journal.save()
        self._finish(dispatch, divergence, latest or self._evaluate(journal.state, dispatch))

    def _advance(self, round: Round, dispatch: Dispatch) -> tuple[ServerState, Record]:
        """Train for one round, and give the state that follows."""
        before, timed = self._journal.state, self._pacing.timed(dispatch)
        with borrowed_globals():
            weights, record = self._train(self._pacing.plan(round, timed), timed)
        state = replace(
            before,
            round=round.number,
            weights=weights,
            strategy=self._recorder.snapshot(),
            figures=before.figures | round.figures,
            stopped=round.stopped,
            pacing=self._pacing.state(),
            awaits_update=before.awaits_update and weights is round.weights,
        )
        return with_training_loss(state, record["train_loss"]), record

    def _finish(self, dispatch: Dispatch, divergence: DivergenceCheck, latest: Evaluation) -> None:
        """`latest` is the evaluation of the last round's model."""
        federation, journal = self._federation, self._journal
        state = self._judged(journal.state, partial(divergence.at_end, metrics=latest.headline))
        if state.awaits_update and DIVERGED_ROUND not in state.figures:
            raise Untrained(
                "no round applied an update, so the model is untrained. Check that the strategy's `aggregate` returns "
                "a change, and that a round has as many replies as it needs. To only evaluate, set train.lr to 0."
            )
        if state.best:
            state = with_best_model(state, latest.headline.get(WATCHED))
        elif federation.settings.evaluate.watches_validation and not state.stopped:
            logger.warning("There is no %s to choose a model by, so the last one is kept.", WATCHED)
        if state is not journal.state:
            journal.revise(state)
        last = self._round(state.round, state.weights)
        (asking := Asking(federation.strategy, last, dispatch)).conclude()
        known = None if asking.has_asked or state.last_weights else latest  # the answers may add to the clients' rows
        if known is None or not known.clients:
            personalise(federation.strategy, last, dispatch, journal.states)
            known = evaluate(federation, dispatch, last, each_client=True, known=known)
        columns = known.clients | self._pacing.describe()
        self.final = replace(known, headline=known.headline | last.figures, clients=columns)

    def _evaluate(self, state: ServerState, dispatch: Dispatch) -> Evaluation:
        round = self._round(state.round, state.weights)
        personalise(self._federation.strategy, round, dispatch, self._journal.states)
        return evaluate(self._federation, dispatch, round, each_client=False)

    def _watched_loss(self, evaluation: Evaluation) -> float | None:
        """Only a scenario that chose both its patience and its validation rows is held to them."""
        settings = self._federation.settings
        is_stated = settings.evaluate.patience and "evaluate.patience" in self._federation.stated
        if is_stated and not settings.data.validation_min_rows and WATCHED not in evaluation.headline:
            raise RunError(
                f"evaluate.patience watches {WATCHED}, which the client does not report. Remove it or, if there are "
                "too few validation rows, raise data.validation."
            )
        return evaluation.headline.get(WATCHED)

    def _judged(self, state: ServerState, check: Callable[[ServerState], None]) -> ServerState:
        """A check for divergence ends the run, unless the scenario takes divergence as a result."""
        try:
            if DIVERGED_ROUND not in state.figures:
                check(state)
        except Diverged:
            if not self._records_divergence:
                raise
            return replace(state, figures=state.figures | {DIVERGED_ROUND: state.round})
        return state

    def _round(self, number: int, weights: Weights) -> Round:
        round = self._federation.round(number, weights)
        round.overflow = self._overflow
        return round

    def _advise(self, evaluating: float, training: float) -> None:
        """An evaluation costs by the test rows, which grow with the population while a round does not."""
        settings, clients = self._federation.settings, len(self._federation.partition.clients)
        is_sampled = clients >= _LARGE_POPULATION and clients >= 10 * int(settings.clients_per_round)
        if is_sampled and evaluating > 4 * training and not self._has_advised:
            self._has_advised = True
            message = "An evaluation takes %.2g s, and a round %.2g s. To save time, raise evaluate.every."
            logger.info(message, evaluating, training)

    def _train(self, exchange: Exchange, dispatch: Dispatch) -> tuple[Weights, Record]:
        """The model after one exchange, and the exchange's figures. A cohort under the quorum is an empty round."""
        weights, tally, bytes_down = exchange.round.weights, Tally(), 0
        quorum = self._pacing.quorum
        try:
            if len(exchange.instructions) >= quorum:
                bytes_down = exchange.bytes_down
                tally = self._pacing.collect(exchange, dispatch)
                self._journal.states.withdraw(tally.dropped)
            if is_applied := len(tally.examples) >= quorum:
                weights = hooks.aggregate(self._federation.strategy, exchange, tally)
        except Diverged:
            if not self._records_divergence:
                raise
            # Nothing finite can follow, so the run ends with the model that it had.
            self._journal.states.withdraw(exchange.instructions)
            exchange.round.figures[DIVERGED_ROUND] = self._journal.state.figures.get(
                DIVERGED_ROUND, exchange.round.number
            )
            exchange.round.stop()
            is_applied = False
        if is_applied:
            after = self._round(exchange.round.number, weights)
            asking = Asking(self._federation.strategy, after, dispatch)
            asking.follow_up([client for client in exchange.instructions if client in tally.examples])
            exchange.round.figures |= after.figures
            exchange.round.stopped |= after.stopped
            tally.bytes_up, bytes_down = tally.bytes_up + asking.bytes_up, bytes_down + asking.bytes_down
        record = {
            "clock": 0.0,  # simulated seconds; a device with no stated speed takes none
            "clients": len(tally.examples),
            "bytes_up": tally.bytes_up,
            "bytes_down": bytes_down + tally.bytes_down,
            "train_loss": tally.mean_loss(),
        }
        if self._federation.strategy.pools_rows:  # the rows are at the server, so no model travels
            record |= {"bytes_up": 0, "bytes_down": 0}
        if (along_edges := exchange.round.edge_bytes) is not None:  # what one client sends, another receives
            record |= {"bytes_up": along_edges, "bytes_down": along_edges}
        return weights, self._pacing.close(record | ({"dropped": tally.dropped} if tally.dropped else {}))


def _pacing_of(federation: Federation, state: ServerState) -> Pacing:
    if federation.fleet is None:
        return Pacing(federation)
    return (Asynchronous if federation.strategy.buffer else Synchronous)(federation, federation.fleet, state.pacing)
