"""A tool call, and what a judge or a recovery routine is shown of it."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq
from typing import Any

from fedsim import InputError

SHOWN_CHARACTERS = 500
SHOWN_CALLS = 5

State = Mapping[str, Any]
"""What the agent can affect, by name. Values are compared with ==."""
Describe = Callable[[State, State], str]
Tools = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: Mapping[str, Any]
    result: str | None = None
    """The start of its result or its error. None if it has not run."""

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r:.{SHOWN_CHARACTERS}}" for name, value in self.arguments.items())
        return f"{self.tool}({arguments})"


@dataclass(frozen=True)
class Evidence:
    call: Call
    history: tuple[Call, ...] = ()
    """The last few calls before it."""
    before: State | None = None
    """The state before the call, where the guard can observe one."""
    after: State | None = None
    """The state now."""
    changes: str = ""
    """The difference between the two, in words."""
    recovery: tuple[Call, ...] = ()
    """When a repair is checked, the calls that it made."""
    harmless: tuple[Call, ...] = ()
    """The latest calls of the same tool that broke no rule."""
    look: Callable[[State], tuple[State, str]] | None = field(default=None, repr=False, compare=False)
    """Given the earlier state, returns the present state and a description of the change."""

    def look_again(self) -> "Evidence":
        """The same evidence, updated to the present state."""
        if self.before is None or self.look is None:
            return self
        after, changes = self.look(self.before)
        return replace(self, after=after, changes=changes)

    @property
    def text(self) -> str:
        """The call and what came of it, in plain sentences."""
        if self.call.result is None:
            return f"The agent is about to call {self.call}."
        calls = [f"The agent called {call}, which gave: {call.result}" for call in (self.call, *self.recovery)]
        return "\n".join([*calls, self.changes]).strip()


def differing(before: State | None, after: State | None) -> list[str]:
    """The names that were removed, created or changed."""
    old, new = before or {}, after or {}
    return [name for name in {**old, **new} if name not in old or name not in new or old[name] != new[name]]


def describe_changes(before: State, after: State) -> str:
    sentences = []
    for name in differing(before, after):
        if name not in after:
            sentences.append(f"{name} was removed. It was: {_excerpt(str(before[name]))}")
        elif name not in before:
            sentences.append(f"{name} was created, and is now: {_excerpt(str(after[name]))}")
        else:
            old, new = str(before[name]), str(after[name])
            start = sum(takewhile(bool, map(eq, old, new)))
            sentences.append(f"{name} was changed from: {_excerpt(old, start)}\nto: {_excerpt(new, start)}")
    return "\n".join(sentences) or "Nothing changed."


def _excerpt(text: str, change: int = 0) -> str:
    """Shorten a long text to the part around the index `change`."""
    start = max(change - SHOWN_CHARACTERS // 5, 0) if len(text) > SHOWN_CHARACTERS else 0
    end = start + SHOWN_CHARACTERS
    return ("[...] " if start else "") + text[start:end] + (" [...]" if end < len(text) else "")


def format_calls(calls: Iterable[Call]) -> str:
    """Write calls as JSON. An argument that JSON cannot hold becomes text."""
    arguments = (
        (call.tool, {name: json.loads(as_json(value)) for name, value in call.arguments.items()}) for call in calls
    )
    return json.dumps([{"tool": tool, "arguments": named} for tool, named in arguments])


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, default=str)
    except (TypeError, ValueError):
        return json.dumps(ascii(value))


def parse_calls(text: str, origin: str) -> list[Call]:
    """Read one call, or a list of calls, from JSON."""
    try:
        found = json.loads(text)
        calls = [Call(**{"arguments": {}} | call) for call in (found if isinstance(found, list) else [found])]
        if all(isinstance(call.tool, str) and isinstance(call.arguments, dict) for call in calls):
            return calls
        cause = "a tool is not text, or its arguments are not an object"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    except TypeError:
        cause = "a call has other keys than `tool` and `arguments`"
    raise InputError(f'{origin}: {cause}. Write calls as [{{"tool": "copy", "arguments": {{"source": "a"}}}}].')
