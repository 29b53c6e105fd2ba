"""How many bad clients a robust rule must withstand, and Flower's robust strategies held to that number."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flwr.serverapp.strategy import Bulyan, FedAvg, FedMedian, FedTrimmedAvg, MultiKrum
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.common.errors import SettingError
from fedsim.core.round import Updates

logger = logging.getLogger("fedsim")

BAD_SHARE = 0.2
"""The share of a cohort that may be bad, where the scenario states none."""


def count_bad(share: float, cohort: int) -> int:
    """That share of the cohort, rounded down, but at least one client unless the share is 0."""
    if not share:
        return 0
    count = int(share * cohort + 1e-9)  # 0.29 x 100 is a little under 29
    return max(count, 1)


def has_enough_replies(updates: Updates, needed: int) -> bool:
    """Whether a robust rule may use this round's replies. If not, the log and `skipped_round` say so."""
    if len(updates) >= needed:
        return True
    message = "Round %d: the model is not updated. The strategy needs %d replies to withstand bad clients, and has %d."
    logger.warning(message, updates.round.number, needed, len(updates))
    updates.round.record(skipped_round=updates.round.number)
    return False


class StockDefences:
    """Flower's robust rules size themselves by the replies that arrive, so dropouts can turn them into a mean."""

    def __init__(self, layers: Iterable[FlowerStrategy], clients_per_round: int) -> None:
        self._planned = {
            layer: max(int(clients_per_round * layer.fraction_train), layer.min_train_nodes)
            for layer in layers
            if isinstance(layer, FedTrimmedAvg | FedMedian | MultiKrum | Bulyan)
        }
        for rule, planned in self._planned.items():
            if planned < (needed := _replies_needed(rule, planned)):
                raise SettingError(
                    "strategy",
                    f"{type(rule).__name__} needs {needed} replies a round to withstand bad clients, and asks for "
                    f"{planned}. Raise clients_per_round or strategy.fraction_train, or choose another strategy.",
                )

    def allow(self, updates: Updates) -> bool:
        needs = (_replies_needed(rule, planned) for rule, planned in self._planned.items())
        return has_enough_replies(updates, max(needs, default=0))

    @contextmanager
    def at_planned_strength(self, replies: int) -> Iterator[None]:
        """Meanwhile a trimmed mean of this many replies cuts as many as it would of the planned cohort."""
        stated = {rule: rule.beta for rule in self._planned if isinstance(rule, FedTrimmedAvg)}
        for rule, beta in stated.items():
            # Flower rounds beta x replies down. The quarter survives that, and keeps beta under a half.
            rule.beta = (count_bad(beta, max(self._planned[rule], replies)) + 0.25) / replies
        try:
            yield
        finally:
            for rule, beta in stated.items():
                rule.beta = beta


def _replies_needed(rule: FedAvg, planned: int) -> int:
    if isinstance(rule, Bulyan):
        return 4 * rule.num_malicious_nodes + 3
    if isinstance(rule, MultiKrum):
        bad = rule.num_malicious_nodes
        # A score covers the n - bad - 2 nearest replies, or one. Were they fewer than `bad`, all could be bad too.
        scoring = 2 * bad + (2 if bad > 1 else 1)
        return max(scoring, rule.num_nodes_to_select + bad) if bad else 1
    return 2 * count_bad(rule.beta if isinstance(rule, FedTrimmedAvg) else BAD_SHARE, planned) + 1
