"""Reading what a method's classes define, for `MethodSpec`. What fedsim would ignore or misread is refused."""

import difflib
import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.data.written import AsWritten


def _are_names(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(name, str) for name in value)


_FITS: dict[str, Callable[[Any], bool]] = {
    "client": lambda value: isinstance(value, str | type),
    "reads": lambda value: isinstance(value, str) and value in ("sum", "each"),
    "buffer": lambda value: value is None or isinstance(value, int | np.integer),
    "outputs": _are_names,
    "not_checkpointed": _are_names,
    "local_trainer": lambda value: value is None or hasattr(value, "train"),
    "update_parts": _are_names,
    "queries": lambda value: isinstance(value, Mapping) and all(map(callable, value.values())),
    "as_written": lambda value: isinstance(value, AsWritten | None),
    "default_model": lambda value: isinstance(value, str | None) or callable(value),
    "unsavable": lambda value: isinstance(value, str | None),
}
"""The values of each flag that is more than true or false."""


class Flagged:
    """The base of `Strategy` and `Client`. It refuses to hold anything else under the name of a flag or a hook."""

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __setattr__(self, name, value):
            _check_attribute(self, name, value)
            super().__setattr__(name, value)


def interface_of(half: Flagged) -> dict[str, Any]:
    """The hooks and flags of `Strategy` or of `Client`, whichever it extends, with their defaults."""
    return _members(next(each for each in type(half).__mro__ if Flagged in each.__bases__))


def _members(base: type) -> dict[str, Any]:
    ours = [each for each in reversed(base.__mro__) if each.__module__.startswith("fedsim")]
    return {name: usual for each in ours for name, usual in vars(each).items() if not name.startswith("_")}


def own_hooks(instance: object, base: type) -> frozenset[str]:
    """The hooks of `base` that the instance, or its class, has replaced."""
    hooks = {name: usual for name, usual in _members(base).items() if inspect.isfunction(usual)}
    return frozenset(
        name for name, usual in hooks.items() if name in vars(instance) or getattr(type(instance), name) is not usual
    )


def is_stated(subclass: type, name: str, after: Collection[str]) -> bool:
    """Whether a class defines `name` no earlier than it replaces any of the hooks that this speaks of."""
    return name in vars(next(base for base in subclass.__mro__ if vars(base).keys() & {name, *after}))


def check_options(half: Flagged, options: Mapping[str, Any], inherited: Flagged | None = None) -> None:
    """Refuse an option that the constructor has stored as a flag, unless the class says that it means the flag.

    `inherited` is the strategy from which a wrapper copies its flags.
    """
    interface = interface_of(half)
    for name, value in vars(half).items():
        _check_attribute(half, name, value)  # a frozen dataclass does not go through `__setattr__`
        if name not in interface or _declares(type(half), name):
            continue
        if inherited and value is getattr(inherited, name):
            continue
        # Under another name only a number is telling. Two truth values, or two words such as `none`, match by chance.
        is_telling = value and type(value) is int
        for option, given in options.items():
            if (option == name or is_telling) and type(given) is type(value) and given == value:
                raise TypeError(
                    f"the option {option!r} is stored as `self.{name}`, which fedsim reads as a flag. Store it under "
                    f"another name or, if it is meant as that flag, also write `{name} = {interface[name]!r}` in the "
                    "class"
                )


def _declares(subclass: type, flag: str) -> bool:
    """Whether a class has the flag in its body, beside a constructor. A dataclass's field is only an option."""
    return any(
        {flag, "__init__"} <= vars(each).keys() and flag not in getattr(each, "__dataclass_fields__", ())
        for each in subclass.__mro__
    )


def _check_attribute(half: Flagged, name: str, value: Any) -> None:
    if name not in (interface := interface_of(half)):
        return
    if inspect.isfunction(interface[name]):
        kind, fits = "hook", callable(value)
    else:
        kind, fits = "flag", _FITS[name](value) if name in _FITS else isinstance(value, int | np.bool_)
    if not fits:
        raise TypeError(
            f"`self.{name}` is a {kind} that fedsim reads, and cannot be this {type(value).__name__}. "
            "Store it under another name"
        )


_SELECTING, _EVALUATING = "`select` and `instruct`", "`instruct_evaluation`"
_COMBINING, _TRAINING = "the client's `measure` and `combine`", "`work`, or only `loss` or `reply`"
_IN_FLOWERS_LOOP = {
    "configure_train": _SELECTING,
    "aggregate_train": "`aggregate`",
    "configure_evaluate": _EVALUATING,
    "aggregate_evaluate": _COMBINING,
    "start": "`setup` and `conclude`",
    "summary": "`report`",
}
"""What only Flower's own loop calls on a fedsim strategy. Like the others, it gives the hook to use for each name."""
_OF_STRATEGIES = {
    **dict.fromkeys(("configure_fit", "sample", "sample_clients"), _SELECTING),
    "initialize_parameters": "`setup`",
    "evaluate": "`conclude`, or the client's `score`",
}
_OF_CLIENTS = {
    "fit": "fedsim.ModuleClient as its base",
    **dict.fromkeys(("local_train", "local_update", "train_step", "train_epoch", "update"), _TRAINING),
    **dict.fromkeys(("training_step", "compute_loss", "criterion"), "`loss`"),
    **dict.fromkeys(("set_parameters", "set_weights"), "`begin`"),
    **dict.fromkeys(("get_parameters", "get_weights"), "`reply`"),
    **dict.fromkeys(("test", "test_step", "validate", "validation_step"), "`score`"),
    "configure_optimizers": "`parameter_groups`, or set train.optimizer",
    "forward": "`predict`",
}
_OF_STOCK = {
    **dict.fromkeys(("configure_fit", "select", "instruct", "start"), "`configure_train`"),
    **dict.fromkeys(("aggregate_fit", "aggregate"), "`aggregate_train`"),
}
_OF_TASKS = {"training_step": "`loss`", **dict.fromkeys(("evaluate", "validation_step", "test_step"), "`metrics`")}
_BOUND = {"train": _TRAINING, "model": "`predict`"}
"""What `bind_client` sets, over anything else of these names."""


def check_strategy_overrides(strategy: FlowerStrategy, in_flowers_loop: bool = False) -> None:
    """Raises TypeError. The strategy is fedsim's or Flower's."""
    if not isinstance(strategy, Flagged):
        refuse_unused(strategy, ("configure_train", "aggregate_train"), _OF_STOCK)
        return
    hooks = interface_of(strategy).keys() - (() if in_flowers_loop else _IN_FLOWERS_LOOP)
    refuse_unused(strategy, hooks, _OF_STRATEGIES | ({} if in_flowers_loop else _IN_FLOWERS_LOOP))


def check_client_overrides(client: Flagged) -> None:
    """Raises TypeError. Call it before `bind_client`."""
    interface = interface_of(client)
    for name, hook in _BOUND.items():
        if hasattr(client, name):
            fix = f"Override {hook}" if callable(getattr(client, name)) else "Store it under another name"
            raise TypeError(f"it has `{name}`, which fedsim replaces with the scenario's {name}. {fix}")
    for name in vars(client):
        if inspect.isfunction(interface.get(name)):  # the runtimes choose their path by the class's hooks
            raise TypeError(f"it sets `self.{name}`, which is a hook. Define `{name}` in the class, or rename it")
    added = (name for base in type(client).__mro__ if _is_frameworks(base) for name in vars(base))
    refuse_unused(client, {*interface, *(name for name in added if not name.startswith("_"))}, _OF_CLIENTS)


def check_task_overrides(task: object, hooks: Collection[str]) -> None:
    """Raises TypeError."""
    for name in vars(task).keys() & set(hooks):
        if callable(getattr(task, name)):
            raise TypeError(f"it sets `self.{name}`, which hides that hook. Store it under another name")
    refuse_unused(task, hooks, _OF_TASKS)


def refuse_unused(half: object, hooks: Collection[str], others: Mapping[str, str]) -> None:
    """A name that the class's own code uses is a helper, whatever it resembles."""
    own = [each for each in type(half).__mro__[:-1] if each.__module__.partition(".")[0] not in ("fedsim", "flwr")]
    members = {name: member for each in own for name, member in vars(each).items()}
    members |= {name: value for name, value in vars(half).items() if name.replace("iz", "is") in hooks}
    for name, member in members.items():
        if name.startswith("_") or name in hooks:
            continue
        meant = _meant(name, callable(member), hooks, others)
        if meant and name not in _attributes_read(type(half).__mro__, own, apart_from=name):
            raise TypeError(
                f"it has `{name}`, which fedsim would ignore. Use {meant}. "
                f"If `{name}` is a helper of your own, start its name with an underscore"
            )


def _meant(name: str, is_method: bool, hooks: Collection[str], others: Mapping[str, str]) -> str | None:
    if name in others:
        return others[name] if is_method else None
    close = difflib.get_close_matches(name.lower(), hooks, n=1, cutoff=0.75)
    if is_method and not close:
        close = sorted((hook for hook in hooks if name.startswith(f"{hook}_")), key=len, reverse=True)
    return f"`{close[0]}`" if close else None


def attributes_read(subclass: type) -> set[str]:
    """The names of the attributes that a method's own code uses, apart from the framework's."""
    own = _own_classes(subclass)
    return _attributes_read(own, own, "")


def train_keys_read(subclass: type) -> set[str] | None:
    """Each KEY of a `self.train.KEY` in a client's own code. None if it hands on `self.train` as a whole."""
    own = _own_classes(subclass)
    functions = (inspect.unwrap(_function_of(member)) for each in own for member in vars(each).values())
    steps = [step for each in functions if inspect.isfunction(each) for step in _instructions(each.__code__)]
    keys = set()
    for owner, attribute, following in zip(steps, steps[1:], steps[2:], strict=False):
        if "self" in owner.argrepr and attribute.argval == "train":
            if following.opname != "LOAD_ATTR":
                return None
            keys.add(following.argval)
    return keys


def _own_classes(subclass: type) -> list[type]:
    return [each for each in subclass.__mro__[:-1] if not _is_frameworks(each)]


def _is_frameworks(owner: type) -> bool:
    package, _, inner = owner.__module__.partition(".")
    return package == "fedsim" and not inner.startswith(("clients", "strategies"))


def _attributes_read(bases: Collection[type], own: Collection[type], apart_from: str) -> set[str]:
    """By the methods of a class, and by the functions and classes beside it, such as those that answer queries."""
    modules = {each.__module__ for each in own} & sys.modules.keys()
    beside = [
        value
        for module in modules
        for value in vars(sys.modules[module]).values()
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == module
    ]
    # Flower's interface, and fedsim's side of it, call the very names that would be ignored here.
    classes = [each for each in (*bases, *beside) if inspect.isclass(each)]
    classes = [each for each in classes if each is not FlowerStrategy and Flagged not in each.__bases__]
    members = [member for each in classes for name, member in vars(each).items() if name != apart_from]
    functions = (inspect.unwrap(_function_of(member)) for member in (*beside, *members))
    steps = (step for each in functions if inspect.isfunction(each) for step in _instructions(each.__code__))
    return {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}


def _function_of(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "func", member)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):  # a comprehension, or an inner function
            yield from _instructions(instruction.argval)
