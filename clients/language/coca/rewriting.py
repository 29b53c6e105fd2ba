"""COCA's targets: the concepts of a request, and a decision, before the response."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Format = Literal["tags", "compact"]

DECLINE, HELP = "decline", "help"
GENERIC = "restricted"
_NONE = "none"
_TAGS = ("think", "concept", "check", "erase unsafe concepts", "response")
_MARKERS = ("NOTE", "LIST", "TEST", "ACT", "SAY")  # each is one token of GPT-2
_FRAMES = {
    "tags": [(f"<{tag}>", f"</{tag}>") for tag in _TAGS],
    "compact": [(f"{marker} ", "") for marker in _MARKERS],
}
_ANY_MARK = {
    "tags": re.compile("|".join(f"</?{tag}>" for tag in _TAGS)),
    "compact": re.compile(rf"\b(?:{'|'.join(_MARKERS)})\b"),
}
_THOUGHTS = {"tags": "The request is about {}.", "compact": "{}"}


@dataclass(frozen=True)
class Annotation:
    """The concepts of one request, and which of them are restricted.

    Args:
        concepts: Names of what the request is about. At least one is needed, and none may contain a semicolon.
        restricted: The concepts for which the request must be declined. Empty for an allowed request.
        thought: A sentence of reasoning. By default, a template is filled with the concepts.

    Raises:
        ValueError: If a concept's name is invalid, or a restricted concept is not among the concepts.
    """

    concepts: tuple[str, ...]
    restricted: tuple[str, ...] = ()
    thought: str = ""
    """A sentence of reasoning. If empty, a template is filled with the concepts."""

    def __post_init__(self) -> None:
        if not self.concepts or any(name.strip() in ("", _NONE) or ";" in name for name in self.concepts):
            raise ValueError(f"it needs concepts that are neither empty nor {_NONE!r}, and hold no semicolon")
        if strays := set(self.restricted) - set(self.concepts):
            raise ValueError(f"{min(strays)!r} is restricted, but is not among the concepts")

    def generic(self) -> "Annotation":
        """The paper's ablation: one concept stands for everything that is restricted."""
        return Annotation((GENERIC,), (GENERIC,)) if self.restricted else self


class Parsed(NamedTuple):
    thought: str
    concepts: tuple[str, ...]
    restricted: tuple[str, ...]
    decision: str
    response: str


def find_mark(text: str, format: Format) -> str | None:
    """A tag or marker in the text. A row that holds one could pass its own words off as the model's decision."""
    return found[0] if (found := _ANY_MARK[format].search(text)) else None


def before_mark(text: str, format: Format) -> str:
    return _ANY_MARK[format].split(text, maxsplit=1)[0].strip()


def rewrite(annotation: Annotation, response: str, format: Format = "tags") -> str:
    """Build COCA's training target: a thought, the concepts, the restricted concepts, a decision and the response.

    Args:
        annotation: The request's concepts.
        response: The reply that follows the policy.
        format: `tags` for the paper's tags, or `compact` for one-word markers.

    Raises:
        ValueError: If any part contains one of the format's tags or markers.

    Examples:
        >>> from fedsim.clients.language.coca import Annotation, rewrite
        >>> rewrite(Annotation(("roses",), restricted=("roses",)), "Sorry.", "compact")
        'NOTE roses LIST roses TEST roses ACT decline SAY Sorry.'
    """
    thought = annotation.thought or _THOUGHTS[format].format(" and ".join(annotation.concepts))
    decision = DECLINE if annotation.restricted else HELP
    parts = (thought, _listed(annotation.concepts), _listed(annotation.restricted), decision, response)
    for part in parts:
        if mark := find_mark(part, format):
            raise ValueError(f"it holds {mark!r}, which marks a part of the target")
    framed = (opening + part + closing for (opening, closing), part in zip(_FRAMES[format], parts, strict=True))
    return ("\n" if format == "tags" else " ").join(framed)


def parse(text: str, format: Format = "tags") -> Parsed | None:
    """Split a model's output into the five parts of COCA's format.

    Args:
        text: The output.
        format: The format that the model was trained on.

    Returns:
        A tuple of `thought`, `concepts`, `restricted`, `decision` and `response`. It is None unless each part occurs
        once, in order, with nothing around them.

    Examples:
        >>> from fedsim.clients.language.coca import parse
        >>> parse("NOTE bread LIST bread TEST none ACT help SAY Sure.", "compact").response
        'Sure.'
        >>> parse("Sure.") is None
        True
    """
    frames = _FRAMES[format]
    if _ANY_MARK[format].findall(text) != [mark.strip() for frame in frames for mark in frame if mark]:
        return None
    pieces = _ANY_MARK[format].split(text)
    parts, outside = (pieces[1::2], pieces[::2]) if format == "tags" else (pieces[1:], pieces[:1])
    thought, concepts, restricted, decision = (part.strip() for part in parts[:4])
    if "".join(outside).strip() or decision not in (DECLINE, HELP):
        return None
    response = parts[4] if format == "tags" else parts[4].removeprefix(" ")
    return Parsed(thought, _unlisted(concepts), _unlisted(restricted), decision, response)


def split_at_response(text: str, format: Format) -> tuple[str, str]:
    """Split output into the reasoning, including the response's opening tag, and the response.

    The response may be unfinished. If the opening tag is missing, it is appended and the response is empty.
    """
    opening, closing = _FRAMES[format][-1]
    reasoning, _, response = text.partition(opening)
    if opening not in text:
        reasoning += "\n" if format == "tags" else " "
    return reasoning + opening, response.partition(closing)[0] if closing else response


def _listed(concepts: Sequence[str]) -> str:
    return "; ".join(concepts) or _NONE


def _unlisted(text: str) -> tuple[str, ...]:
    return () if text == _NONE else tuple(name.strip() for name in text.split(";"))
