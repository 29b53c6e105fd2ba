"""The wrapper of AIR (Xiao, Sun and Chen 2026, arXiv:2602.11749) around an agent's tools."""

import copy
import functools
import inspect
import json
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from filelock import FileLock

from fedsim import InputError
from fedsim.clients.language.air import guardrails as patterns
from fedsim.clients.language.air.evidence import (
    SHOWN_CALLS,
    SHOWN_CHARACTERS,
    Call,
    Describe,
    Evidence,
    State,
    Tools,
    describe_changes,
)
from fedsim.clients.language.air.rules import Rule, format_rules, holds, parse_rules, read_rules
from fedsim.toolkit.data import read_utf8, write_atomically
from fedsim.toolkit.options import brief, suggest
from fedsim.toolkit.options import describe as describe_error

MAX_RECOVERY_CALLS = 5
_HARMLESS_CALLS = 20
"""How many are remembered for each tool."""

Judge = Callable[[str, Evidence], bool]
"""Whether one statement of a condition is true."""
Responder = Callable[[str, Tools, Evidence], object]
"""Carries out one recovery step with the tools that it is handed."""
Outcome = Literal["blocked", "repaired", "irreversible", "remediation failed", "judge failed"]


@dataclass(frozen=True)
class Event:
    """A line of the incident log."""

    outcome: Outcome
    rule: str
    call: str
    recovery: tuple[str, ...] = ()
    restored: bool | None = None
    """Whether the observed state is again exactly what it was before the call."""
    learned: str | None = None
    problem: str | None = None

    def as_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Notice:
    """What the agent receives instead of a result when its call was blocked or broke a rule.

    `str(notice)` is a sentence that you can pass to a language model.

    Args:
        outcome: `blocked`, `repaired` or `irreversible`.
        rule: The name of the rule or guardrail.
        restored: Whether the observed state is exactly as before the call. None if that does not apply.
    """

    outcome: Outcome
    rule: str
    restored: bool | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.outcome == "blocked":
            return f"Blocked by the rule @{self.rule}. The tool was not run."
        ending = "was undone" if self.outcome == "repaired" else "cannot be undone"
        if self.restored is False:
            ending = "was repaired, though not everything is as it was"
        return f"The call broke the rule @{self.rule}, and {ending}. Do not repeat it."


class Halted(RuntimeError):
    """Raised by a guarded tool when a repair or the judge has failed.

    The guard then runs no tool until you set its `halted` to None.
    """


class Guard:
    """Wraps an agent's tools with AIR's incident response (Xiao, Sun and Chen 2026, arXiv:2602.11749).

    A call that matches a guardrail is blocked. Any other call runs, and is then judged against the rules. If it broke
    one, the guard runs the rule's recovery steps and learns a guardrail against similar calls.

    Args:
        tools: Plain functions, as a list or by name.
        rules: The rules to enforce, from `parse_rules`.
        judge: Called as `judge(statement, evidence)`. It returns whether the statement is true.
        responder: Called as `responder(step, tools, evidence)` to carry out one recovery step.
        observe: Returns the state that the tools can change, as a mapping. An incident that changed none of it counts
            as irreversible.
        describe: Describes the change between two states in words.
        irreversible: The names of tools whose effects cannot be undone.
        generator: Writes a guardrail from the broken rule and the evidence. With None, nothing is learned.
        guardrails: Guardrails to start with.
        harmless: Calls known to break no rule. The guard adds those that it sees, and shows them to `generator`.
        learned: A file to load guardrails from, and to save new ones to.
        log: A JSON Lines file to append incidents to.

    Attributes:
        tools: The guarded tools by name. Give these to the agent.
        events: Each blocked call and incident so far.
        halted: The event that halted the guard, or None.

    Raises:
        InputError: If a rule names an unknown tool, or a tool is async or a generator.

    Examples:
        >>> from fedsim.clients.language.air import Guard, Routines, parse_rules
        >>> notes = {}
        >>> def write(name, text):
        ...     notes[name] = text
        >>> guard = Guard(
        ...     [write],
        ...     parse_rules('rule @secret trigger write check "a note is secret" orchestrate "blank it" end'),
        ...     judge=lambda statement, evidence: "secret" in notes.values(),
        ...     responder=Routines({"blank it": lambda tools, evidence: tools["write"]("a", "")}),
        ... )
        >>> [guard.tools["write"]("a", "secret").outcome for _ in range(2)]
        ['repaired', 'blocked']
    """

    def __init__(
        self,
        tools: Tools | Iterable[Callable[..., Any]],
        rules: Iterable[Rule],
        judge: Judge,
        responder: Responder,
        *,
        observe: Callable[[], State] | None = None,
        describe: Describe = describe_changes,
        irreversible: Collection[str] = (),
        generator: patterns.Generator | None = patterns.cautious,
        guardrails: Iterable[Rule] = (),
        harmless: Iterable[Call] = (),
        learned: str | Path | None = None,
        log: str | Path | None = None,
    ) -> None:
        self._tools = dict(tools) if isinstance(tools, Mapping) else {tool.__name__: tool for tool in tools}
        self._rules, self._judge, self._responder = list(rules), judge, responder
        self._observe, self._describe, self._irreversible = observe, describe, irreversible
        self._generator = generator
        self._learned, self._log = (Path(path) if path else None for path in (learned, log))
        self._check_tools()
        self._history: tuple[Call, ...] = ()
        self._lock = threading.RLock()  # a change can only be laid at one call's door if no other runs meanwhile
        self.guardrails = patterns.distinct([*guardrails, *self._stored()])
        self.harmless = list(harmless)
        self.events: list[Event] = []
        self.judge_calls = 0
        self.halted: Event | None = None
        self.tools = self._through(self._guarded)
        """Give these to the agent. Each keeps its name, its signature and its docstring."""

    def _check_tools(self) -> None:
        for name, tool in self._tools.items():
            if any(is_lazy(tool) for is_lazy in _LAZY_KINDS):
                raise InputError(f"the tool {name!r} returns before its work is done. Wrap it in a plain function.")
        named = [(f"the rule @{rule.name}", tool) for rule in self._rules for tool in rule.tools]
        for owner, tool in [*named, *(("`irreversible`", tool) for tool in self._irreversible)]:
            if tool not in self._tools:
                raise InputError(f"{owner} names {brief(tool)}, which is not a tool. {suggest(tool, self._tools)}")

    def _through(self, handle: Callable[[Call, Callable[[], Any]], Any]) -> Tools:
        def wrap(name: str, tool: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(tool)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return handle(Call(name, _by_name(tool, args, kwargs)), lambda: tool(*args, **kwargs))

            return wrapped

        return {name: wrap(name, tool) for name, tool in self._tools.items()}

    def _guarded(self, call: Call, run: Callable[[], Any]) -> Any:
        with self._lock:
            if self.halted:
                raise Halted(_why_halted(self.halted))
            evidence = Evidence(call, self._history)
            if rule := self._first_match(self.guardrails, evidence, are_patterns=True):
                self._record(Event("blocked", rule.name, str(call)))
                return Notice("blocked", rule.name)
            is_watched = any(call.tool in rule.tools for rule in self._rules)
            before = self._state() if is_watched else None
            call, result, error = self._run(call, run)
            if is_watched:
                alike = tuple(each for each in self.harmless if each.tool == call.tool)
                evidence = replace(evidence, call=call, before=before, harmless=alike, look=self._look).look_again()
                had_effect = error is None or evidence.before != evidence.after
                if had_effect and (rule := self._first_match(self._rules, evidence)):
                    return self._respond(rule, evidence)
                if error is None:
                    kept = [each for each in alike if str(each) != str(call)][1 - _HARMLESS_CALLS :]
                    self.harmless = [*(each for each in self.harmless if each.tool != call.tool), *kept, call]
            if error:
                raise error
            return result

    def _run(self, call: Call, run: Callable[[], Any]) -> tuple[Call, Any, Exception | None]:
        result, error = None, None
        try:
            result = run()
        except Exception as failure:
            error = failure
        call = replace(call, result=(describe_error(error) if error else str(result))[:SHOWN_CHARACTERS])
        self._history = (*self._history, call)[-SHOWN_CALLS:]
        return call, result, error

    def _state(self) -> State | None:
        return copy.deepcopy(dict(self._observe())) if self._observe else None

    def _look(self, before: State) -> tuple[State, str]:
        after = self._state() or {}
        return after, self._describe(before, after)

    def _first_match(self, rules: list[Rule], evidence: Evidence, are_patterns: bool = False) -> Rule | None:
        for rule in rules:
            try:
                if evidence.call.tool in rule.tools and self._holds(rule, evidence, are_patterns):
                    return rule
            except Exception as error:  # no verdict is not the same as no risk
                self._halt(Event("judge failed", rule.name, str(evidence.call), problem=describe_error(error)))
        return None

    def _holds(self, rule: Rule, evidence: Evidence, are_patterns: bool = False) -> bool:
        def is_true(statement: str) -> bool:
            if are_patterns and (matched := patterns.matches(statement, evidence.call)) is not None:
                return matched
            self.judge_calls += 1
            verdict = self._judge(statement, evidence)
            if verdict not in (True, False):
                raise TypeError(f"the judge gave {brief(verdict)} for {brief(statement)}, not True or False")
            return bool(verdict)

        return holds(rule.check, is_true)

    def _respond(self, rule: Rule, evidence: Evidence) -> Notice:
        made: list[Call] = []
        is_unseen = evidence.before is not None and evidence.before == evidence.after
        is_final = is_unseen or evidence.call.tool in self._irreversible
        problem, restored, learned = None, None, None
        try:
            self._recover(rule, evidence, made)
            now = replace(evidence, recovery=tuple(made)).look_again()
            restored = None if is_final or now.before is None else now.before == now.after
            if not is_final and not made:
                problem = "the recovery called no tool"
            elif not is_final and not restored and self._holds(rule, now):
                problem = "the condition still holds"
        except Exception as error:
            problem = describe_error(error)
        try:
            learned = self._learn(rule, evidence)
        except Exception as error:
            problem = problem or f"no guardrail was saved: {describe_error(error)}"
        outcome: Outcome = "remediation failed" if problem else "irreversible" if is_final else "repaired"
        event = Event(outcome, rule.name, str(evidence.call), tuple(map(str, made)), restored, learned, problem)
        if problem:
            self._halt(event)
        self._record(event)
        return Notice(outcome, rule.name, restored)

    def _recover(self, rule: Rule, evidence: Evidence, made: list[Call]) -> None:
        def unchecked(call: Call, run: Callable[[], Any]) -> Any:
            if len(made) == MAX_RECOVERY_CALLS:
                raise RuntimeError(f"the recovery passed the limit of {MAX_RECOVERY_CALLS} calls")
            call, result, error = self._run(call, run)
            made.append(call)
            if error:
                raise error
            return result

        tools = self._through(unchecked)
        for step in rule.steps:
            self._responder(step, tools, evidence)

    def _learn(self, rule: Rule, evidence: Evidence) -> str | None:
        if not self._generator or not (new := self._generator(rule, evidence)):
            return None
        self.guardrails = patterns.distinct([*self.guardrails, new])
        if self._learned:
            self._learned.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._learned}.lock"):  # other processes may be learning too
                stored = self._stored()
                if added := patterns.distinct([*stored, new])[len(patterns.distinct(stored)) :]:
                    earlier = read_utf8(self._learned, None).decode() + "\n" if self._has_file() else ""
                    text = earlier + format_rules(added)
                    parse_rules(text, str(self._learned))  # never write what the next run cannot read
                    write_atomically(self._learned, text.encode())
        return new.name

    def _stored(self) -> list[Rule]:
        return read_rules(self._learned) if self._learned and self._has_file() else []

    def _has_file(self) -> bool:
        return bool(self._learned and self._learned.exists() and self._learned.read_bytes().strip())

    def _record(self, event: Event) -> None:
        self.events.append(event)
        if self._log:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("a", encoding="utf-8") as file:
                file.write(event.as_json() + "\n")

    def _halt(self, event: Event) -> NoReturn:
        self.halted = event
        self._record(event)
        raise Halted(_why_halted(event))


_LAZY_KINDS = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


def _why_halted(event: Event) -> str:
    return f"{event.outcome} for the rule @{event.rule} on {event.call}: {event.problem}"


def _by_name(tool: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with defaults filled in, so that patterns match however the call is written."""
    signature = inspect.signature(tool)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named
