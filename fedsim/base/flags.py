"""Keeping a method's own attributes apart from the flags and hooks that fedsim reads from the same object."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.data.written import AsWritten


def _are_names(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(name, str) for name in value)


_FITS: dict[str, Callable[[Any], bool]] = {
    "client": lambda value: isinstance(value, str | type),
    "reads": lambda value: isinstance(value, str) and value in ("sum", "each"),
    "buffer": lambda value: value is None or isinstance(value, int | np.integer),
    "outputs": _are_names,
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
    base = next(each for each in type(half).__mro__ if Flagged in each.__bases__)
    return {name: usual for name, usual in vars(base).items() if not name.startswith("_")}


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
