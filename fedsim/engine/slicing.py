"""An exchange in which each client trains the leading corner of the weights that it has room for."""

from collections.abc import Iterator
from dataclasses import replace

from fedsim.exchange.messages import Exchange
from fedsim.exchange.slices import padded
from fedsim.exchange.tally import Tally
from fedsim.parts import WEIGHTS, Parts
from fedsim.runtimes.sites import Dispatch
from fedsim.training.mapped import form


def in_slices(exchange: Exchange, dispatch: Dispatch) -> Iterator[Tally]:
    """Clients of one size form an exchange of their own. Zeros fill their updates up to the declared shapes."""
    groups: dict[object, dict[str, Parts]] = {}
    for client, instruction in exchange.instructions.items():
        groups.setdefault(form(instruction[WEIGHTS]), {})[client] = instruction
    whole = exchange.expected[WEIGHTS]
    assert isinstance(whole.like, dict)
    for instructions in groups.values():
        own = replace(whole, like=next(iter(instructions.values()))[WEIGHTS])
        for tally in dispatch(
            replace(exchange, instructions=instructions, expected=exchange.expected | {WEIGHTS: own})
        ):
            if WEIGHTS in tally.sums:
                tally.sums[WEIGHTS] = padded(tally.sums[WEIGHTS], whole.like)
            if WEIGHTS in tally.each:
                tally.each[WEIGHTS] = {name: padded(update, whole.like) for name, update in tally.each[WEIGHTS].items()}
            yield tally
