"""Learned rules. Their statements are patterns on a call's arguments, which code can match before the tool runs."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from hashlib import sha256
from typing import Any

from fedsim.clients.language.air.evidence import Call, Evidence
from fedsim.clients.language.air.rules import MAX_STRING, Compound, Rule, holds, statements

Generator = Callable[[Rule, Evidence], Rule | None]
"""From the rule that an incident broke and its evidence, a guardrail against the same kind of call."""

_PATTERN = re.compile(r"(?P<name>\w+) (?P<relation>=|is under|has digest) (?P<value>.+)", re.DOTALL)
_PATH_WORDS = re.compile(
    r"(^|_)(path|file|filename|folder|dir|directory|source|src|target|destination|dest|dst|url)(_|$)", re.IGNORECASE
)


def widened(rule: Rule, evidence: Evidence) -> Rule:
    """Widens each path to its folder, keeps each switch, and drops the other arguments.

    A path is an argument that is named like one. A call with no path inside a folder is blocked only as it stands.
    """
    arguments = evidence.call.arguments
    paths = {name: _as_path(value) for name, value in arguments.items() if _PATH_WORDS.search(name)}
    folders = {name: posixpath.dirname(path).rstrip("/") for name, path in paths.items() if path}
    patterns = [f"{name} is under {folder}/" for name, folder in folders.items() if folder]
    if not patterns or max(map(len, patterns)) > MAX_STRING:
        return exact(rule, evidence)
    patterns += [f"{name} = {_written(value)}" for name, value in arguments.items() if isinstance(value, bool)]
    return guardrail(evidence.call.tool, patterns)


def exact(rule: Rule, evidence: Evidence) -> Rule:
    """A blocklist's entry: this call, and no other. A long argument is kept as its digest."""
    written = {name: _written(value) for name, value in evidence.call.arguments.items()}
    patterns = [
        f"{name} = {text}" if len(text) < MAX_STRING // 2 else f"{name} has digest {_digest(text)}"
        for name, text in written.items()
    ]
    return guardrail(evidence.call.tool, patterns or ["always"])


def guardrail(tool: str, patterns: Iterable[str]) -> Rule:
    """Its name follows from its content, so the same guardrail is the same rule at every site."""
    terms = tuple(sorted(set(patterns)))
    check = terms[0] if len(terms) == 1 else Compound("&&", terms)
    return Rule(f"learned_{_digest(json.dumps([tool, terms]))[:12]}", (tool,), check, ("block the call",))


def distinct(rules: Iterable[Rule]) -> list[Rule]:
    """Without repeats. A rule is renamed if its name is taken, as by a guardrail that the user has since edited."""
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
    """None if the statement is no pattern, but words for a judge."""
    if statement == "always":
        return True
    if not (pattern := _PATTERN.fullmatch(statement)):
        return None
    if pattern["name"] not in call.arguments:
        return False
    value = call.arguments[pattern["name"]]
    if pattern["relation"] == "is under":
        return _as_path(value).startswith(_as_path(pattern["value"]).rstrip("/") + "/")
    return pattern["value"] == (_written(value) if pattern["relation"] == "=" else _digest(_written(value)))


def blocks(rule: Rule, call: Call) -> bool:
    """By its patterns alone."""
    return call.tool in rule.tools and holds(rule.check, lambda statement: bool(matches(statement, call)))


def is_shareable(rule: Rule) -> bool:
    """Whether it is just what `widened` makes: folders and switches, with no other text of the site's."""
    texts = statements(rule.check)
    patterns = [_PATTERN.fullmatch(text) for text in texts]
    kinds = {found and (found["value"] if found["relation"] == "=" else found["relation"]) for found in patterns}
    return "is under" in kinds and kinds <= {"is under", "true", "false"} and rule == guardrail(rule.tools[0], texts)


def _as_path(value: Any) -> str:
    """Spelt in one way, so that `./a//b` and `c/../a/b` are both under `a/`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return posixpath.normpath(text.replace("\\", "/")) if isinstance(text, str) else ""


def _written(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, default=str)
    except (TypeError, ValueError):
        return ascii(value)


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
