"""Collecting an exchange's replies, and naming the clients that are left out."""

import logging
from collections.abc import Iterable

from fedsim.errors import Diverged, RunError
from fedsim.exchange.messages import Exchange
from fedsim.exchange.spilling import Spill
from fedsim.exchange.tally import Tally

logger = logging.getLogger("fedsim")
_NAMED_AT_MOST = 5


def collect(exchange: Exchange, tallies: Iterable[Tally], quorum: int) -> Tally:
    """Add up the chunks in their fixed order. Too few good replies end the run."""
    total, overflow = Tally(), exchange.round.overflow
    spill = Spill(overflow) if overflow else None
    for tally in tallies:
        total.add(tally)
        if spill:
            spill.admit(tally.each, total.each)
    if spill and spill.hand_back(total.each):
        total.spill = spill
    number, asked = exchange.round.number, len(exchange.instructions)
    dropped = [(client, total.dropped[client]) for client in exchange.instructions if client in total.dropped]
    activity = {"train": "training", "evaluate": "the evaluation", "query": "a query"}[exchange.task]
    if len(total.examples) < quorum:
        count = f"only {len(total.examples)} of {asked} replies are good, under the quorum of {quorum}"
        client, reason = dropped[0]
        is_not_finite = "finite number" in reason or "NaN" in reason
        hint = " If training has diverged, lower train.lr." if is_not_finite else ""
        raise (Diverged if is_not_finite else RunError)(
            f"round {number}, {activity}: {count if total.examples else 'every reply is bad'}. "
            f"Client {client}: {reason}.{hint}"
        )
    for client, reason in dropped[:_NAMED_AT_MOST]:
        logger.warning("Round %d: client %s is left out of %s: %s.", number, client, activity, reason)
    if len(dropped) > _NAMED_AT_MOST:
        logger.warning("Round %d: %d more clients are left out of %s.", number, len(dropped) - _NAMED_AT_MOST, activity)
    return total
