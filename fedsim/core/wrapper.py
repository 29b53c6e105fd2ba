"""A strategy that adds to another."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar, cast

from pydantic import Field

from fedsim.common.parts import Weights
from fedsim.common.registry import KINDS
from fedsim.core.round import Round, Updates
from fedsim.core.strategy import Strategy
from fedsim.scenario.options import Nested

Hook = TypeVar("Hook", bound=Callable[..., Any])
_OF_BASE = "base/"
_COPIED = (
    *("client", "personalised", "has_global_model", "pools_rows", "pools_sums", "reads", "reads_each_later"),
    *("uses_topology", "buffer", "sends_slices", "most_rounds", "has_server_step"),
)
_REBUILT = (*_COPIED, "base", "outputs", "queries", "takes_newcomers")


def _left_to_base(hook: Hook) -> Hook:
    @wraps(hook)
    def forwarded(self: "Wrapper", *arguments: Any, **named: Any) -> Any:
        return getattr(self.base, hook.__name__)(*arguments, **named)

    return cast(Hook, forwarded)


class Wrapper(Strategy):
    """A strategy that adds to another one, its `base`. Every hook is passed on to the base unless you override it.

    Extend a hook through `super()`. The base's client does the training, so put extra work at the sites in `queries`. A
    wrapper takes its flags from its base.

    Examples:
        >>> import fedsim
        >>> class Halved(fedsim.Wrapper):
        ...     def aggregate(self, updates):
        ...         return {name: step / 2 for name, step in super().aggregate(updates).items()}
        >>> strategy = {"name": Halved, "base": "fedprox"}
        >>> run = fedsim.run({"data": "wine", "strategy": strategy, "rounds": 2}, report=False)
    """

    takes_newcomers = True

    def __init__(
        self,
        base: Annotated[
            Strategy,
            Nested("strategy", KINDS["strategy"].default),
            Field(description="The strategy that trains the model."),
        ],
    ) -> None:
        self.base = base
        for flag in _COPIED:
            own, inherited = getattr(type(self), flag), getattr(base, flag)
            if flag == "reads_each_later":  # it may speak of the wrapper's own queries
                inherited = own or inherited
            elif own not in (getattr(Wrapper, flag), inherited):
                raise TypeError(f"it has `{flag} = {own!r}`, but a wrapper takes that from its base. Set it there")
            setattr(self, flag, inherited)
        shared = {*base.outputs} & {*self.outputs} or {
            topic for topic, answer in base.queries.items() if self.queries.get(topic, answer) is not answer
        }
        if shared:
            raise ValueError(f"it and its base both have {min(shared)!r}. Choose another base")
        self.takes_newcomers = self.takes_newcomers and base.takes_newcomers
        self.outputs = (*base.outputs, *self.outputs)
        self.queries = {**base.queries, **self.queries}

    defaults = _left_to_base(Strategy.defaults)
    equip = _left_to_base(Strategy.equip)
    select = _left_to_base(Strategy.select)
    relay_order = _left_to_base(Strategy.relay_order)
    instruct = _left_to_base(Strategy.instruct)
    instruct_evaluation = _left_to_base(Strategy.instruct_evaluation)
    instruct_personalising = _left_to_base(Strategy.instruct_personalising)
    workload = _left_to_base(Strategy.workload)
    reply_bytes = _left_to_base(Strategy.reply_bytes)
    expects = _left_to_base(Strategy.expects)
    follow_up = _left_to_base(Strategy.follow_up)
    conclude = _left_to_base(Strategy.conclude)
    report = _left_to_base(Strategy.report)
    report_pooled = _left_to_base(Strategy.report_pooled)
    describe = _left_to_base(Strategy.describe)
    export = _left_to_base(Strategy.export)
    explain = _left_to_base(Strategy.explain)

    def setup(self, round: Round) -> None:
        inherited = self.base.queries.keys() - type(self).queries.keys()
        self.base.setup(round)
        withdrawn = inherited - self.base.queries.keys()
        self.queries = {topic: answer for topic, answer in self.queries.items() if topic not in withdrawn}
        self.personalised, self.has_global_model = self.base.personalised, self.base.has_global_model

    def aggregate(self, updates: Updates) -> Weights | None:
        return self.base.aggregate(updates)

    def state_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in super().state_dict().items() if name not in _REBUILT}
        return own | {_OF_BASE + name: value for name, value in self.base.state_dict().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        inner = {name: value for name, value in state.items() if name.startswith(_OF_BASE)}
        super().load_state_dict({name: value for name, value in state.items() if name not in inner})
        self.base.load_state_dict({name.removeprefix(_OF_BASE): value for name, value in inner.items()})
