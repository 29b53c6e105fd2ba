"""The round loop. It names no method and knows no runtime."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from fedsim.base import hooks
from fedsim.engine.asking import Asking
from fedsim.engine.asynchronous import Asynchronous
from fedsim.engine.evaluation import Evaluation, evaluate
from fedsim.engine.federation import Federation
from fedsim.engine.journal import Journal, StrategyRecorder
from fedsim.engine.pacing import Pacing, Record
from fedsim.engine.personalising import personalise
from fedsim.engine.stopping import watch_validation
from fedsim.engine.synchronous import Synchronous
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import Round
from fedsim.exchange.spilling import Overflow
from fedsim.exchange.tally import Tally
from fedsim.parts import Weights
from fedsim.randomness import borrowed_globals
from fedsim.runtimes.sites import Dispatch
from fedsim.store.server_state import ServerState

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
        self._has_advised = False
        self.final = Evaluation({})

    def run(self, dispatch: Dispatch) -> None:
        federation, journal, settings = self._federation, self._journal, self._federation.settings
        final = known = None
        started = time.perf_counter()
        while journal.state.round < settings.rounds and not journal.state.stopped:
            round = self._round(journal.state.round + 1, journal.state.weights)
            every, patience = settings.evaluate.every, settings.evaluate.patience
            is_due = every > 0 and round.number % every == 0
            round.is_evaluated = is_due or round.number == settings.rounds
            timed = self._pacing.timed(dispatch)
            with borrowed_globals():
                weights, record = self._train(self._pacing.plan(round, timed), timed)
            figures = journal.state.figures | round.figures
            strategy, best = self._recorder.snapshot(), journal.state.best
            state = ServerState(round.number, weights, strategy, figures, round.stopped, best, self._pacing.state())
            record = {"round": round.number, "seconds": time.perf_counter() - started} | record | round.figures

            is_last = round.stopped or round.number == settings.rounds
            if is_last or is_due:
                after, evaluating = self._round(round.number, weights), time.perf_counter()
                personalise(federation.strategy, after, dispatch, journal.states)
                evaluation = evaluate(federation, dispatch, after, each_client=False)
                record |= evaluation.headline | evaluation.over_clients
                if every == 1 and not is_last:
                    self._advise(time.perf_counter() - evaluating, record["seconds"])
                final = evaluation if is_last and evaluation.clients else None
                known = evaluation if is_last and not (final or patience) else None
                if patience and is_due:  # not the extra last one, which a longer run would not have had
                    state = watch_validation(
                        state, evaluation.headline, patience * every, not federation.is_personalised
                    )

            started = time.perf_counter()  # a checkpoint counts towards the round that follows it
            journal.close_round(state, record)
            self._on_round(record)
        journal.save()
        last = self._round(journal.state.round, journal.state.weights)
        (asking := Asking(federation.strategy, last, dispatch)).conclude()
        if final is None or asking.has_asked:  # the answers may add to the clients' rows
            personalise(federation.strategy, last, dispatch, journal.states)
            final = evaluate(federation, dispatch, last, each_client=True, known=None if asking.has_asked else known)
        columns = final.clients | self._pacing.describe()
        self.final = replace(final, headline=final.headline | last.figures, clients=columns)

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
        if len(exchange.instructions) >= quorum:
            bytes_down = exchange.bytes_down
            tally = self._pacing.collect(exchange, dispatch)
            self._journal.states.withdraw(tally.dropped)
        if len(tally.examples) >= quorum:
            weights = hooks.aggregate(self._federation.strategy, exchange, tally)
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
