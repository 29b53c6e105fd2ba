"""AIR's rule language: reading it, writing it, and evaluating a condition. No rule's text is ever run as code.

file  = { rule }
rule  = "rule" "@" name "trigger" tool {tool} "check" cond "orchestrate" string {string} "end"
cond  = term {"&&" term} | term {"||" term}
term  = string | "!" term | "(" cond ")"
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from fedsim import InputError
from fedsim.toolkit.data import read_utf8
from fedsim.toolkit.options import brief

MAX_CHARACTERS = 1_000_000
MAX_STRING = 2_000
MAX_DEPTH = 32

_KEYWORDS = ("rule", "trigger", "check", "orchestrate", "end")
_TOKEN = re.compile(
    r"""(?P<skipped>\s+|//[^\n]*|/\*.*?\*/)
    |(?P<string>"(?:[^"\\\n]|\\[^\n])*+")
    |(?P<name>[^\W\d][\w.-]*)
    |(?P<sign>&&|\|\||[!()@])""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Compound:
    operator: Literal["&&", "||", "!"]
    terms: tuple["Condition", ...]


Condition = str | Compound


@dataclass(frozen=True)
class Rule:
    name: str
    tools: tuple[str, ...]
    check: Condition
    steps: tuple[str, ...]


def holds(condition: Condition, is_true: Callable[[str], bool]) -> bool:
    """`is_true` is asked about one statement at a time, and only until the answer is settled."""
    if isinstance(condition, str):
        return is_true(condition)
    values = (holds(term, is_true) for term in condition.terms)
    return all(values) if condition.operator == "&&" else any(values) != (condition.operator == "!")


def statements(condition: Condition) -> list[str]:
    return (
        [condition] if isinstance(condition, str) else [text for term in condition.terms for text in statements(term)]
    )


def format_rules(rules: Iterable[Rule]) -> str:
    return "\n".join(
        f"rule @{rule.name}\n"
        f"  trigger {' '.join(map(_quoted, rule.tools))}\n"
        f"  check {format_condition(rule.check)}\n"
        f"  orchestrate {' '.join(map(_quoted, rule.steps))}\n"
        "end\n"
        for rule in rules
    )


def format_condition(condition: Condition, is_inner: bool = False) -> str:
    if isinstance(condition, str):
        return _quoted(condition)
    terms = [format_condition(term, is_inner=True) for term in condition.terms]
    if condition.operator == "!":
        return f"!{terms[0]}"
    joined = f" {condition.operator} ".join(terms)
    return f"({joined})" if is_inner else joined


def _quoted(text: str) -> str:
    return "".join(
        character if character.isprintable() else json.dumps(character)[1:-1]
        for character in json.dumps(text, ensure_ascii=False)
    )


def parse_rules(text: str, origin: str = "the rules") -> list[Rule]:
    """Parse rules in AIR's rule language.

    Args:
        text: The rules.
        origin: What error messages call the text, such as its file name.

    Returns:
        The rules, each with its `name`, `tools`, `check` and `steps`.

    Raises:
        InputError: At the first syntax error, with its line and column.

    Examples:
        >>> from fedsim.clients.language.air import parse_rules
        >>> (rule,) = parse_rules('rule @kept trigger delete check "a file is gone" orchestrate "restore it" end')
        >>> rule.name, rule.tools, rule.steps
        ('kept', ('delete',), ('restore it',))
    """
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin}: it exceeds the limit of {MAX_CHARACTERS:,} characters. Remove some rules.")
    return _Parser(re.sub(r"\r\n?", "\n", text), origin).rules()


def read_rules(path: str | Path) -> list[Rule]:
    path = Path(path)
    if path.is_file() and path.stat().st_size > 4 * MAX_CHARACTERS:
        raise InputError(f"{path}: it exceeds the limit of {MAX_CHARACTERS:,} characters. Remove some rules.")
    return parse_rules(read_utf8(path, None).decode(), str(path))


class _Token(NamedTuple):
    kind: str
    """`string`, `name`, a keyword or a sign; empty at the end of the text."""
    text: str
    start: int


class _Parser:
    def __init__(self, text: str, origin: str) -> None:
        self._text, self._origin = text, origin
        self._tokens = self._scan()
        self._next = next(self._tokens)

    def rules(self) -> list[Rule]:
        found: dict[str, Rule] = {}
        while self._next.kind:
            self._take("rule", "`rule`")
            self._take("@", "@ and the rule's name")
            name = self._take("name", "the rule's name")
            if name.text in found:
                self._refuse(name.start, f"there is already a rule @{name.text}. Rename one.")
            self._take("trigger", "`trigger`")
            tools = self._several("a tool's name", "string", "name")
            self._take("check", "`check`")
            check = self._condition(depth=0)
            self._take("orchestrate", "`orchestrate`")
            steps = self._several("a recovery step in double quotes", "string")
            self._take("end", "`end`")
            found[name.text] = Rule(name.text, tools, check, steps)
        return list(found.values())

    def _condition(self, depth: int) -> Condition:
        terms = [self._term(depth)]
        if self._next.kind not in ("&&", "||"):
            return terms[0]
        operator: Literal["&&", "||"] = "&&" if self._next.kind == "&&" else "||"
        while self._next.kind in ("&&", "||"):
            if self._next.kind != operator:
                self._refuse(self._next.start, "&& and || are mixed. Add brackets to say which binds first.")
            self._advance()
            terms.append(self._term(depth))
        return Compound(operator, tuple(terms))

    def _term(self, depth: int) -> Condition:
        if self._next.kind not in ("!", "("):
            return self._take("string", "a condition in double quotes").text
        if depth == MAX_DEPTH:
            self._refuse(self._next.start, f"brackets and ! nest deeper than the limit of {MAX_DEPTH}. Flatten them.")
        if self._advance().kind == "!":
            return Compound("!", (self._term(depth + 1),))
        inner = self._condition(depth + 1)
        self._take(")", "a closing bracket")
        return inner

    def _several(self, wanted: str, *kinds: str) -> tuple[str, ...]:
        found = [self._take(self._next.kind if self._next.kind in kinds else kinds[0], wanted).text]
        while self._next.kind in kinds:
            found.append(self._advance().text)
        return tuple(found)

    def _take(self, kind: str, wanted: str) -> _Token:
        if self._next.kind != kind:
            found = brief(self._next.text) if self._next.kind else "the end of the text"
            self._refuse(self._next.start, f"found {found}. Write {wanted} here.")
        return self._advance()

    def _advance(self) -> _Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _scan(self) -> Iterator[_Token]:
        index = 0
        while index < len(self._text):
            match = _TOKEN.match(self._text, index) or self._refuse_character(index)
            if match.lastgroup == "string":
                yield _Token("string", self._unquoted(match[0], index), index)
            elif match.lastgroup != "skipped":
                yield _Token(match[0] if match["sign"] or match[0] in _KEYWORDS else "name", match[0], index)
            index = match.end()
        yield _Token("", "", index)

    def _unquoted(self, quoted: str, index: int) -> str:
        try:
            text: str = json.loads(quoted, strict=False)
        except json.JSONDecodeError as error:
            self._refuse(index + error.pos, r"this is not a valid escape. Write a backslash as \\ and a quote as \".")
        if re.search(r"[\ud800-\udfff]", text):
            self._refuse(index, r"a \u escape in this string is half of a character. Write the character itself.")
        if not text.strip():
            self._refuse(index, "the string is empty. Fill it in.")
        if len(text) > MAX_STRING:
            self._refuse(index, f"the string exceeds the limit of {MAX_STRING:,} characters. Shorten it.")
        return text

    def _refuse_character(self, index: int) -> NoReturn:
        if self._text.startswith("/*", index):
            self._refuse(index, "the comment never ends. Close it with */.")
        if (character := self._text[index]) == '"':
            self._refuse(index, 'the string does not end on its line. Close it with ".')
        self._refuse(index, f'{character!r} is not part of the language. Put text in straight quotes ("), or after //.')

    def _refuse(self, index: int, problem: str) -> NoReturn:
        line, column = self._text.count("\n", 0, index) + 1, index - self._text.rfind("\n", 0, index)
        raise InputError(f"{self._origin}, line {line}, column {column}: {problem}") from None
