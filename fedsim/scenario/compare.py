"""The blocks inside a scenario's `compare`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from fedsim.scenario.block import Block, Name, Names

FINAL, BEST, LAST = "final", "best", "last"


def _check_round(text: str) -> str:
    if not re.fullmatch(f"{FINAL}|{BEST}|{LAST}(-[1-9][0-9]{{0,8}})?", text):
        raise ValueError("Make it final, last, best, or last-K such as last-10")
    return text


def _check_label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9:._-]+", text):
        raise ValueError("Use only letters, digits and : . _ - as in tab:main")
    return text


RoundRule = Annotated[str, AfterValidator(_check_round)]


class SearchSettings(Block):
    space: dict[str, Any] = Field(
        default={},
        description="Dotted keys that every arm tunes, each with a list of values or a range such as "
        "`{low: 0.01, high: 1, log: true}`.",
    )
    budget: Annotated[int, Field(ge=2, le=1000)] = Field(
        default=10, description="The training budget of each arm under each condition, counted in complete runs."
    )
    pruning: bool = Field(default=True, description="Whether a trial that lags behind is stopped early.")


class TableSettings(Block):
    caption: Name = Field(default="", description="The start of the caption. fedsim adds what the numbers are.")
    label: Annotated[str, AfterValidator(_check_label)] | None = Field(
        default=None, description="For `\\ref`. Default: `tab:` and the name of the comparison's folder."
    )
    spread: Literal["std", "interval"] = Field(
        default="std", description="What follows ±: the standard deviation, or half of the 95% interval."
    )
    percent: bool | None = Field(default=None, description="Print percentages. Default: for metrics between 0 and 1.")
    digits: Annotated[int, Field(ge=0, le=12)] | None = Field(
        default=None, description="Decimal places. Default: two for a percentage, and else four significant digits."
    )
    columns: Names = Field(default=[], description="A title for each condition. Default: its values in the grid.")
    references: Names = Field(default=[], description="Reference arms, printed below a line and never in bold.")
