"""A fedsim strategy inside Flower's own loop."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedsim.base import hooks
from fedsim.base.overriding import check_strategy_overrides
from fedsim.errors import RunError
from fedsim.exchange.messages import Exchange
from fedsim.exchange.round import Round
from fedsim.exchange.tally import tally_replies
from fedsim.flower import records
from fedsim.randomness import SecretSeed, keyed_globals
from fedsim.roster import Roster

if TYPE_CHECKING:
    from fedsim.base.strategy import Strategy

logger = logging.getLogger("fedsim")

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"
"""Flower's records do not say which arrays are buffers, so torch's names for them must."""


class FlowerHosting:
    """Translates Flower's four message methods into a strategy's hooks. A client's name is its node id."""

    def __init__(
        self,
        strategy: "Strategy",
        seed: int | None = None,
        clients_per_round: int | None = None,
        min_nodes: int = 1,
        timeout: float = 3600,
    ) -> None:
        check_strategy_overrides(strategy, in_flowers_loop=True)
        if strategy.uses_topology:
            raise RunError("Flower's own loop has no topology. Run this strategy in a scenario with `runtime: flower`.")
        if strategy.buffer or strategy.sends_slices:
            raise RunError(
                "Flower's own loop takes like replies from one cohort. Use a scenario with `runtime: flower`."
            )
        self._strategy = strategy
        self._seed = seed or 0
        self._secret = SecretSeed.create() if seed is None else None  # the nodes may be real sites
        self._clients_per_round = clients_per_round
        self._min_nodes = max(min_nodes, clients_per_round or 1)
        self._timeout = timeout
        self._exchange: Exchange | None = None

    def configure_train(self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> list[Message]:
        if self._exchange is None:
            with keyed_globals(self._seed, "setup"):
                self._strategy.setup(self._round(0, arrays, grid))
        elif self._exchange.round.stopped:  # Flower's loop cannot end early, so the remaining rounds are empty
            return []
        self._exchange = hooks.plan_training(self._strategy, self._round(number, arrays, grid))
        return records.encode_instructions(self._exchange, _nodes(self._exchange), config)

    def aggregate_train(self, replies: Iterable[Message]) -> tuple[ArrayRecord | None, MetricRecord | None]:
        exchange, replies = self._exchange, list(replies)
        if exchange is None or not exchange.instructions or (exchange.round.stopped and not replies):
            return None, None
        tally = tally_replies(records.decode_replies(replies, _nodes(exchange)), exchange)
        for client, reason in tally.dropped.items():
            logger.warning("Round %d: node %s is left out: %s", exchange.round.number, client, reason)
        if not tally.examples:
            raise RunError(f"round {exchange.round.number}: every reply is bad; the warnings above say why.")
        weights = hooks.aggregate(self._strategy, exchange, tally)
        metrics = _mean_metrics(reply for reply in replies if str(reply.metadata.src_node_id) in tally.examples)
        metrics.update({name: value for name, value in exchange.round.figures.items() if value is not None})
        return records.to_record(weights), metrics

    def configure_evaluate(self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> list[Message]:
        exchange = hooks.plan_evaluation(self._strategy, self._round(number, arrays, grid))
        return records.encode_instructions(exchange, _nodes(exchange), config)

    def aggregate_evaluate(self, replies: Iterable[Message]) -> MetricRecord | None:
        return _mean_metrics(reply for reply in replies if not reply.has_error()) or None

    def _round(self, number: int, arrays: ArrayRecord, grid: Grid) -> Round:
        deadline = time.monotonic() + self._timeout
        while len(nodes := sorted(grid.get_node_ids())) < self._min_nodes:
            if time.monotonic() > deadline:
                raise RunError(f"only {len(nodes)} of the {self._min_nodes} nodes needed have connected.")
            time.sleep(0.1)
        clients = Roster(map(str, nodes))
        weights = records.from_record(arrays)
        buffers = frozenset(name for name in weights if name.endswith(_STATISTICS))
        round = Round(number, weights, clients, self._clients_per_round or len(nodes), self._seed, buffers)
        round.hook_secret = self._secret
        return round


def _nodes(exchange: Exchange) -> dict[str, int]:
    return {client: int(client) for client in exchange.instructions}


def _mean_metrics(replies: Iterable[Message]) -> MetricRecord:
    """Each number's mean over the replies that have it, weighted by their examples."""
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
        metrics = records.metrics_of(reply.content)
        numbers = {name: value for name, value in metrics.items() if not isinstance(value, list)}
        examples = numbers.pop(records.EXAMPLES, 1)
        for name, value in numbers.items() if examples > 0 else ():
            totals[name] += examples * value
            counts[name] += examples
    return MetricRecord({name: total / counts[name] for name, total in totals.items()})
