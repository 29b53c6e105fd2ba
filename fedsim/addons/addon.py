"""The server half of an option."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.base.wrapper import Wrapper
from fedsim.errors import RunError
from fedsim.exchange.messages import Exchange, Part
from fedsim.exchange.tally import Tally
from fedsim.parts import WEIGHTS, Parts, Weights, tensors_of
from fedsim.runtimes.conduct import RESERVED
from fedsim.runtimes.sites import Dispatch


class Addon(Wrapper):
    """A wrapper that also carries the training exchanges. It adds nothing to the checkpoint."""

    def open(self, folder: Path, is_resumed: bool) -> None:
        """Called before the first round, with the run's folder."""

    def carry(self, exchange: Exchange, dispatch: Dispatch) -> Iterable[Tally]:
        """What the strategy is to see of a training exchange."""
        return dispatch(exchange)

    def facts(self) -> dict[str, str]:
        """Lines for `fedsim check`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return self.base.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.base.load_state_dict(state)


def carried(addons: Sequence[Addon], dispatch: Dispatch) -> Dispatch:
    """The first add-on is the nearest to the strategy, and the last is the nearest to the clients."""
    for addon in reversed(addons):
        dispatch = partial(_route, addon, dispatch)
    return dispatch


def _route(addon: Addon, dispatch: Dispatch, exchange: Exchange) -> Iterable[Tally]:
    return addon.carry(exchange, dispatch) if exchange.task == "train" and exchange.expected else dispatch(exchange)


def with_orders(exchange: Exchange, orders: Callable[[str], Parts]) -> Exchange:
    """The exchange with more for each site's own half of the option, which its client never sees."""
    instructions = {
        client: instruction | {RESERVED: instruction.get(RESERVED, {}) | orders(client)}
        for client, instruction in exchange.instructions.items()
    }
    return replace(exchange, instructions=instructions)


def read_singly(expected: dict[str, Part]) -> dict[str, Part]:
    return {name: replace(declared, read="each") for name, declared in expected.items()}


def declared_weights(exchange: Exchange) -> Weights:
    return tensors_of(exchange.expected[WEIGHTS].like) or {}


def parameters_in(tensors: Weights, buffers: Iterable[str]) -> Weights:
    left_out = set(buffers)
    return {name: tensor for name, tensor in tensors.items() if name not in left_out}


def require_weights_sent(exchange: Exchange, key: str) -> None:
    """A site can work out its update only from weights that it was sent."""
    needed = declared_weights(exchange).keys() & exchange.round.weights.keys()
    for client, instruction in exchange.instructions.items():
        if missing := needed - instruction.get(WEIGHTS, {}).keys():
            raise RunError(
                f"round {exchange.round.number}: {key} needs each client to know its update, but the strategy expects "
                f"{min(missing)!r} from {client} without sending it as part of {WEIGHTS!r}. Send it, or remove {key}."
            )
