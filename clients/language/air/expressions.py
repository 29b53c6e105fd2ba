"""Calls and conditions as a language model writes them, in Python's syntax. They are parsed, and never run."""

import ast
import inspect
import json
import re
from collections.abc import Collection
from typing import Any

from fedsim.clients.language.air.evidence import Call, Tools, as_json
from fedsim.clients.language.air.rules import Compound, Condition
from fedsim.toolkit.options import brief

_MAX_CHARACTERS = 100_000
_SIGNS = {ast.Eq: "=", ast.Gt: ">", ast.GtE: ">=", ast.Lt: "<", ast.LtE: "<="}
_OPPOSITES = {ast.NotEq: ast.Eq, ast.NotIn: ast.In}
FORMS = '"words" in name, name == value, name > number, name < number, name.startswith("folder/"), and, or, not'


def read_call(reply: str, tools: Tools) -> Call:
    """Parse a tool call from a model's reply. Raises ValueError with a message for the model."""
    match _parsed(reply):
        case ast.Call(ast.Name(tool), positional, keywords) if tool in tools:
            args, named = map(_literal, positional), {each.arg or "": _literal(each.value) for each in keywords}
            try:
                bound = inspect.signature(tools[tool]).bind(*args, **named)
            except TypeError as error:
                raise ValueError(f"{tool}: {error}") from None
            return Call(tool, dict(zip(bound.arguments, bound.args, strict=False)) | named)
    raise ValueError(f"that is no call of {' or '.join(tools)}")


def read_condition(reply: str, arguments: Collection[str]) -> Condition:
    """Turn a model's Python condition into patterns on `arguments`. Raises ValueError with a message for the model."""
    return _condition(_parsed(reply), arguments)


def code_in(reply: str) -> str:
    """The code in a reply, without the reasoning and code fences around it."""
    answer = reply.rpartition("</think>")[2]
    block = re.search(r"```(?:\w*\n)?(.*?)```", answer, re.DOTALL)
    return (block[1] if block else answer).strip().strip("`")


def _parsed(reply: str) -> ast.expr:
    """Parse the whole reply as an expression or, failing that, its first line."""
    code = code_in(reply)[:_MAX_CHARACTERS]
    for text in (code, code.partition("\n")[0]):
        try:
            return ast.parse(text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    raise ValueError("that is no Python expression")


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError(f"{brief(ast.unparse(node))} is no plain value") from None


def _ignores_case(argument: ast.expr) -> bool:
    """Whether an argument is wrapped in `.lower()` or `.upper()`, the only calls that a condition may hold."""
    return isinstance(argument, ast.Call)


def _condition(node: ast.expr, arguments: Collection[str]) -> Condition:
    def name(of: ast.expr) -> str:
        match of:
            case ast.Name(found) if found in arguments:
                return found
            case ast.Call(ast.Attribute(inner, "lower" | "upper"), []):
                return name(inner)
        raise ValueError(f"{brief(ast.unparse(of))} is none of the arguments {', '.join(arguments)}")

    match node:
        case ast.BoolOp(operator, terms):
            inner = tuple(_condition(term, arguments) for term in terms)
            return Compound("&&" if isinstance(operator, ast.And) else "||", inner)
        case ast.UnaryOp(ast.Not(), term):
            return Compound("!", (_condition(term, arguments),))
        case ast.Compare(left, [ast.NotEq() | ast.NotIn() as sign], right):
            return Compound("!", (_condition(ast.Compare(left, [_OPPOSITES[type(sign)]()], right), arguments),))
        case ast.Compare(ast.Constant(str(words)), [ast.In()], [right]) if words.strip():
            return f"{name(right)} contains {json.dumps(words)}"
        case ast.Compare(left, [ast.In()], [ast.List(values) | ast.Tuple(values) | ast.Set(values)]) if values:
            choices = tuple(_condition(ast.Compare(left, [ast.Eq()], [value]), arguments) for value in values)
            return Compound("||", choices) if len(choices) > 1 else choices[0]
        case ast.Compare(left, [sign], [right]) if type(sign) in _SIGNS:
            argument, value = name(left), _literal(right)
            if isinstance(sign, ast.Eq) and isinstance(value, str) and _ignores_case(left):
                return f"{argument} equals {json.dumps(value)}"
            if isinstance(sign, ast.Eq) or type(value) in (int, float):
                return f"{argument} {_SIGNS[type(sign)]} {as_json(value)}"
        case ast.Call(ast.Attribute(left, "startswith"), [ast.Constant(str(start))]) if start.strip("/ "):
            if start.endswith("/") and not _ignores_case(left):
                return f"{name(left)} is under {start}"
            return f"{name(left)} starts with {json.dumps(start)}"
        case ast.Name():
            return f"{name(node)} = true"
    raise ValueError(f"use only these forms: {FORMS}")
