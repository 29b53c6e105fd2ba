"""One chunk's round in the hands of the client's own `work_together`."""

from collections.abc import Mapping, Sequence

from fedsim.base.client import Client
from fedsim.data.rows import ClientData
from fedsim.exchange.messages import Exchange
from fedsim.exchange.tally import Tally, tally_replies
from fedsim.parts import copy_parts
from fedsim.runtimes.sites import snapshot_state
from fedsim.store.codec import Snapshot
from fedsim.training.mapped import CannotBatch
from fedsim.training.optimizing import working_with


def work_chunk(
    client: Client, exchange: Exchange, views: Sequence[ClientData], stored: Mapping[str, Snapshot]
) -> tuple[Tally, dict[str, Snapshot]]:
    """The chunk's tally and new states. The client works on copies, so if it raises nothing has changed."""
    names = [data.client for data in views]
    states = [stored[name].restore() for name in names]
    with working_with(client.model):
        replies = list(client.work_together([copy_parts(exchange.instructions[name]) for name in names], states, views))
    if len(replies) != len(names):
        raise CannotBatch(f"`work_together` gave {len(replies)} replies for {len(names)} clients")
    tally = tally_replies(dict(zip(names, replies, strict=True)), exchange)
    return tally, dict(zip(names, map(snapshot_state, states), strict=True))
