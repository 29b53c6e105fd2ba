"""A tool call, and what a judge or a recovery routine is shown of it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fedsim import InputError

SHOWN_CHARACTERS = 500
SHOWN_CALLS = 5

State = Mapping[str, Any]
"""What the agent can affect, by name. Values are compared with ==."""
Describe = Callable[[State, State], str]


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

    @property
    def text(self) -> str:
        """The call and what came of it, in plain sentences."""
        if self.call.result is None:
            return f"The agent is about to call {self.call}."
        calls = [f"The agent called {call}, which gave: {call.result}" for call in (self.call, *self.recovery)]
        return "\n".join([*calls, self.changes]).strip()


def describe_changes(before: State, after: State) -> str:
    sentences = [f"{name} was removed." for name in before if name not in after]
    for name, value in after.items():
        if name not in before or before[name] != value:
            verb = "changed" if name in before else "created"
            sentences.append(f"{name} was {verb}, and is now: {value!s:.{SHOWN_CHARACTERS}}")
    return "\n".join(sentences) or "Nothing changed."


def parse_calls(text: str, origin: str) -> list[Call]:
    """From JSON: one call, or a list of them."""
    try:
        found = json.loads(text)
        calls = [Call(**{"arguments": {}} | call) for call in (found if isinstance(found, list) else [found])]
        if all(isinstance(call.tool, str) and isinstance(call.arguments, dict) for call in calls):
            return calls
        cause = "a tool is not text, or its arguments are no object"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    except TypeError:
        cause = "a call has other keys than `tool` and `arguments`"
    raise InputError(f'{origin}: {cause}. Write calls as [{{"tool": "copy", "arguments": {{"source": "a"}}}}].')
