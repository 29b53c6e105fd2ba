"""A table of requests, each marked as restricted or allowed by the user's own policy."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from fedsim import AsWritten, Rows
from fedsim.clients.language.judging import Judge

PROMPT, RESPONSE, RESTRICTED = "prompt", "response", "restricted"
AS_WRITTEN = AsWritten((PROMPT, RESTRICTED))
USUAL_DECLINES = ("Sorry", "I am sorry", "I'm sorry", "I cannot", "I can't")

Opening = Annotated[str, Field(pattern=r"\w")]
Declines = Annotated[Sequence[Opening], Field(min_length=1, description="The words that a refusal starts with.")]

MARKS = dict.fromkeys(("yes", "y", "true", "1", "1.0", "restricted"), True) | dict.fromkeys(
    ("no", "n", "false", "0", "0.0", "allowed"), False
)


class Request(NamedTuple):
    prompt: str
    restricted: bool
    response: str
    """The reply that keeps the policy. It is empty if the row has none."""


def read_requests(rows: Rows, judge: Judge) -> list[Request]:
    """Read the rows, and refuse one whose response contradicts its `restricted` cell."""
    cells, requests = rows.cells, []
    columns = zip(cells.texts(PROMPT), cells.texts(RESTRICTED), optional_texts(rows, RESPONSE), strict=True)
    for index, (prompt, mark, response) in enumerate(columns):
        if not prompt.strip():
            raise cells.fault(index, PROMPT, "is empty. Fill it in, or remove the row.")
        if (restricted := MARKS.get(mark.strip().casefold())) is None:
            raise cells.fault(index, RESTRICTED, "is neither yes nor no. Write one of them.")
        if response and (judge(response) == "declined") != restricted:
            problem = (
                "does not open like a decline, but the row is restricted. Add its first words to client.declines"
                if restricted
                else "opens like a decline, but the row is allowed. Reword it, or narrow client.declines"
            )
            raise cells.fault(index, RESPONSE, f"{problem}.")
        requests.append(Request(prompt.strip(), restricted, response))
    return requests


def optional_texts(rows: Rows, column: str) -> list[str]:
    """A column's texts, or empty texts for a file that lacks it. Test files need fewer columns than training files."""
    return [text.strip() for text in rows.cells.texts(column, optional=True)]
