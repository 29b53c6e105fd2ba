"""Learned rules. Their statements are patterns on a call's arguments, which code can match before the tool runs."""

import json
import operator
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from hashlib import sha256
from typing import Any

from fedsim.clients.language.air.evidence import Call, Evidence, as_json
from fedsim.clients.language.air.rules import MAX_STRING, Compound, Condition, Rule, format_condition, holds, statements

Generator = Callable[[Rule, Evidence], Rule | None]
"""Writes a guardrail against similar calls, given the rule that an incident broke and the evidence."""

_PATTERN = re.compile(r"(?P<name>\w+) (?P<relation>=|is under|has digest) (?P<value>.+)", re.DOTALL)
_WORDS_PATTERN = re.compile(r'(?P<name>\w+) (?P<relation>contains|starts with|equals) (?P<value>"(?:[^"\\]|\\.)*")')
_NUMBER_PATTERN = re.compile(r"(?P<name>\w+) (?P<relation>[<>]=?) (?P<value>-?\d+(\.\d+)?(e[-+]?\d+)?)")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_PATH_WORDS = re.compile(
    r"(^|_)(path|file|filename|folder|dir|directory|source|src|target|destination|dest|dst|url)(_|$)", re.IGNORECASE
)


def cautious(rule: Rule, evidence: Evidence) -> Rule:
    """Widens each path to its folder, unless that blocks a harmless call, and keeps the other arguments as they are.

    Any of those may be what broke the rule, and a repeat that slips through is still judged and repaired.
    """
    call, folders = evidence.call, _folders(evidence.call)
    written = guardrail(call.tool, (_same(call) | folders).values())
    return exact(rule, evidence) if any(blocks(written, each) for each in evidence.harmless) else written


def widened(rule: Rule, evidence: Evidence) -> Rule:
    """Widen each path to its folder, keep the boolean flags, and drop the other arguments."""
    call, folders = evidence.call, _folders(evidence.call)
    switches = [pattern for name, pattern in _same(call).items() if isinstance(call.arguments[name], bool)]
    return guardrail(call.tool, [*folders.values(), *switches]) if folders else exact(rule, evidence)


def exact(rule: Rule, evidence: Evidence) -> Rule:
    """Block only this exact call."""
    return guardrail(evidence.call.tool, _same(evidence.call).values())


def _folders(call: Call) -> dict[str, str]:
    """A pattern for each argument that is named like a path, and lies in a folder."""
    paths = {name: _as_path(value) for name, value in call.arguments.items() if _PATH_WORDS.search(name)}
    folders = {name: posixpath.dirname(path).rstrip("/") for name, path in paths.items() if path}
    patterns = {name: f"{name} is under {folder}/" for name, folder in folders.items() if folder}
    return patterns if all(len(pattern) <= MAX_STRING for pattern in patterns.values()) else {}


def _same(call: Call) -> dict[str, str]:
    """For each argument, a pattern that matches only its value. A long value is stored as its digest."""
    written = {name: as_json(value) for name, value in call.arguments.items()}
    return {
        name: f"{name} = {text}" if len(text) < MAX_STRING // 2 else f"{name} has digest {_digest(text)}"
        for name, text in written.items()
    }


def guardrail(tool: str, patterns: Iterable[str]) -> Rule:
    """A guardrail that blocks the calls that match all the patterns."""
    terms = tuple(sorted(set(patterns))) or ("always",)
    return _named(tool, terms[0] if len(terms) == 1 else Compound("&&", terms), terms)


def blocking(tool: str, check: Condition) -> Rule:
    """A guardrail with any condition."""
    if isinstance(check, str) or check == Compound("&&", tuple(statements(check))):
        return guardrail(tool, statements(check))
    return _named(tool, check, format_condition(check))


def _named(tool: str, check: Condition, content: object) -> Rule:
    """Name a guardrail by its content, so that equal guardrails have the same name at every site."""
    return Rule(f"learned_{_digest(json.dumps([tool, content]))[:12]}", (tool,), check, ("block the call",))


def distinct(rules: Iterable[Rule]) -> list[Rule]:
    """Drop repeated rules. A rule whose name is taken, such as by a guardrail that the user edited, is renamed."""
    first: dict[object, Rule] = {}
    names: set[str] = set()
    for rule in rules:
        if (rule.tools, rule.check) not in first:
            while rule.name in names:
                rule = replace(rule, name=f"{rule.name}_")
            first[rule.tools, rule.check] = rule
            names.add(rule.name)
    return list(first.values())


def matches(statement: str, call: Call) -> bool | None:
    """Whether a call matches a pattern. None if the statement is not a pattern, and so needs a judge."""
    if statement == "always":
        return True
    forms = _PATTERN, _WORDS_PATTERN, _NUMBER_PATTERN
    if not (pattern := next(filter(None, (form.fullmatch(statement) for form in forms)), None)):
        return None
    if pattern["name"] not in call.arguments:
        return False
    value, wanted = call.arguments[pattern["name"]], pattern["value"]
    match pattern["relation"]:
        case "is under":
            return _as_path(value).startswith(_as_path(wanted).rstrip("/") + "/")
        case "contains":
            return _as_words(json.loads(wanted)) in _as_words(value)
        case "starts with":
            return _as_words(value).lstrip().startswith(_as_words(json.loads(wanted)))
        case "equals":
            return _as_words(value) == _as_words(json.loads(wanted))
        case "=":
            return wanted == as_json(value)
        case "has digest":
            return wanted == _digest(as_json(value))
    try:
        return bool(_ORDERS[pattern["relation"]](float(value), float(wanted)))
    except (TypeError, ValueError, OverflowError):
        return False


def blocks(rule: Rule, call: Call) -> bool:
    """Whether a guardrail's patterns block a call. Other statements count as false."""
    return call.tool in rule.tools and holds(rule.check, lambda statement: bool(matches(statement, call)))


def is_shareable(rule: Rule) -> bool:
    """Whether a guardrail holds only folders and boolean flags, as `widened` writes them."""
    texts = statements(rule.check)
    patterns = [_PATTERN.fullmatch(text) for text in texts]
    kinds = {found and (found["value"] if found["relation"] == "=" else found["relation"]) for found in patterns}
    return "is under" in kinds and kinds <= {"is under", "true", "false"} and rule == guardrail(rule.tools[0], texts)


def _as_path(value: Any) -> str:
    """Normalise a path, so that `./a//b` and `c/../a/b` are both under `a/`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return posixpath.normpath(text.replace("\\", "/")) if isinstance(text, str) else ""


def _as_words(value: Any) -> str:
    return re.sub(r"\s+", " ", str(value).casefold())


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
