"""Everything that the framework needs to know of a method, read from its classes in one place."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fedsim.core.client import Answer, Client, Trainer
from fedsim.core.flower.stock import StockStrategy
from fedsim.core.introspection import interface_of, is_stated, own_hooks
from fedsim.core.replies import Part
from fedsim.core.steps import SteppedStrategy
from fedsim.core.strategy import Strategy
from fedsim.core.wrapper import Wrapper
from fedsim.data.written import AsWritten
from fedsim.tasks import SummedTask

OBJECTIVE_HOOKS = frozenset({"predict", "loss", "penalty"})
"""A client's hooks that decide what is differentiated."""
STEP_HOOKS = frozenset({"parameter_groups", "adjust_gradients", "after_each_step"})
"""Those that act on one client's optimiser."""
EACH_STEP_HOOKS = frozenset({"loss", "penalty", "adjust_gradients", "after_each_step"})
"""Those that are given the instruction and the state at every step."""
TELLING_HOOKS = ("evaluate", "score", "measure", "exhibits", "report", "export")
"""Those whose results leave a client beside its updates."""
_TRAINING_HOOKS = "begin", "reply", "fit", "work", "local_steps", "local_trainer", *OBJECTIVE_HOOKS, *STEP_HOOKS
_DEVICE_HOOKS = "loss", "penalty", "predict", "score", "work", "adjust_gradients", "after_each_step"


@dataclass(frozen=True)
class MethodSpec:
    """A method's flags, and the hooks that it overrides. A transform's `check` reads it to refuse a method.

    `Strategy` and `Client` say what each flag means.
    """

    name: str
    """The strategy's name, as the scenario has it."""
    strategy_class: str
    """The class of the strategy that trains, inside any wrappers."""
    client_class: str
    strategy_traits: frozenset[str]
    """The hooks and flags in which the strategy, or one inside it, departs from `Strategy`."""
    client_hooks: frozenset[str]
    """The hooks that the client overrides."""
    transform_hooks: dict[str, frozenset[str]]
    """The hooks that each transform overrides, by the transform's name."""

    personalised: bool
    has_global_model: bool
    pools_rows: bool
    pools_sums: bool
    uses_topology: bool
    buffer: int | None
    sends_slices: bool
    most_rounds: int
    has_server_step: bool
    takes_newcomers: bool
    queries: Mapping[str, Answer]
    strategy_outputs: tuple[str, ...]
    chooses_clients: bool
    adds_flowers_noise: bool

    default_model: Any
    as_written: AsWritten | None
    shares_rows: bool
    loads_own_data: bool
    has_opaque_loop: bool
    keeps_private: bool
    unsavable: str | None
    update_parts: tuple[str, ...]
    client_outputs: tuple[str, ...]
    local_trainer: Trainer | None
    begins_as_sent: bool
    has_pure_hooks: bool
    has_pure_code: bool
    """Whether the user's own class sets `has_pure_hooks`, which then covers the network, task and Dataset too."""
    is_portable: bool
    takes_step_limit: bool
    allows_dp_sgd: bool
    dp_sgd_covers_work: bool
    works_together: bool
    """Whether the client has its own `work_together`, and no subclass has changed `work` since."""

    expected: dict[str, Part] = field(default_factory=dict)
    """The parts of a reply in round 1. It is filled in for `Transform.check`."""

    @classmethod
    def read(
        cls, strategy: Strategy | None, client: Client, name: str = "", transforms: Mapping[str, object] = {}
    ) -> "MethodSpec":
        """Read a method's classes. A run reads them again after `setup`, which may set a flag."""
        layers, flags, hooks = _layers(strategy), strategy or Strategy, own_hooks(client, Client)
        if model := vars(client).get("model"):  # the client's `loss` is its task's
            hooks |= own_hooks(model.task, SummedTask) & {"loss"}

        def promise(flag: str, *about: str) -> bool:
            """What a class says of its hooks, a subclass that replaces one must say again."""
            return bool(getattr(client, flag)) and (flag in vars(client) or is_stated(type(client), flag, about))

        is_pure = promise("has_pure_hooks", *_TRAINING_HOOKS)
        promiser = next(base for base in type(client).__mro__ if "has_pure_hooks" in vars(base))
        derived: dict[str, Any] = {
            "strategy_class": type(layers[-1]).__name__ if layers else "",
            "client_class": type(client).__name__,
            "strategy_traits": frozenset(trait for layer in layers for trait in _traits(layer)),
            "client_hooks": hooks,
            "transform_hooks": {key: own_hooks(each, _root_of(each)) for key, each in transforms.items()},
            "personalised": flags.personalised or client.personalised,
            "strategy_outputs": tuple(flags.outputs),
            "client_outputs": tuple(client.outputs),
            "chooses_clients": bool(layers) and "select" in own_hooks(layers[-1], Strategy),
            "adds_flowers_noise": any(isinstance(layer, StockStrategy) and layer.adds_noise for layer in layers),
            "begins_as_sent": promise("begins_as_sent", "begin"),
            "has_pure_hooks": is_pure,
            "has_pure_code": is_pure and not promiser.__module__.startswith("fedsim."),
            "is_portable": promise("is_portable", *_DEVICE_HOOKS),
            "takes_step_limit": promise("takes_step_limit", "work"),
            "dp_sgd_covers_work": is_stated(type(client), "allows_dp_sgd", ["work"]),
            "works_together": "work_together" in hooks and is_stated(type(client), "work_together", ["work"]),
        }
        copied = {each.name for each in fields(cls)} - {"name", "expected", *derived}
        return cls(
            name, **derived, **{flag: getattr(client if hasattr(Client, flag) else flags, flag) for flag in copied}
        )

    @property
    def is_one_model(self) -> bool:
        """Whether the run ends with one model for all the clients."""
        return self.has_global_model and not self.personalised

    @property
    def cpu_reason(self) -> str | None:
        """Why `runtime.device: auto` keeps the client on the CPU."""
        own = next((f"has its own `{hook}` and " for hook in _DEVICE_HOOKS if hook in self.client_hooks), "")
        return None if self.is_portable else f"{self.client_class} {own}is not marked `is_portable`"

    def own_hook(self, *hooks: str) -> str | None:
        """A phrase for a message that names the first of these hooks that the client overrides, or None."""
        return next((f"{self.client_class} has its own `{hook}`" for hook in hooks if hook in self.client_hooks), None)


def _layers(strategy: Strategy | None) -> list[Strategy]:
    """From the outermost wrapper to the strategy that trains."""
    if strategy is None:
        return []
    return [strategy, *_layers(strategy.base if isinstance(strategy, Wrapper) else None)]


def _traits(strategy: Strategy) -> Iterator[str]:
    # The adapter's `select` offers Flower's strategy only the cohort that chance has drawn.
    yield from own_hooks(
        strategy, next(kind for kind in (Wrapper, StockStrategy, Strategy) if isinstance(strategy, kind))
    )
    flags = {name: usual for name, usual in interface_of(strategy).items() if not callable(usual)}
    yield from (name for name, usual in flags.items() if getattr(strategy, name) != usual)
    if isinstance(strategy, StockStrategy) and strategy.needs_losses:
        yield "needs_losses"
    if isinstance(strategy, SteppedStrategy):
        yield "steps"


def _root_of(instance: object) -> type:
    return next(each for each in reversed(type(instance).__mro__) if each.__module__.startswith("fedsim"))
