"""A client that replays its log, one row a round, against the server's ranking."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from fedsim import AsWritten, Client, ClientData, InputError, Parts, Reply, Rows, Table, Written
from fedsim.clients.optimization.inverse.learner import MAX_ITEMS, difference
from fedsim.clients.optimization.inverse.log import CHOSEN, OFFERED, entries
from fedsim.clients.optimization.inverse.sets import Action
from fedsim.toolkit.data import name_key
from fedsim.toolkit.options import brief

RANKING, PLACE, OUTCOME, OPENING = "ranking", "place", "outcome", "opening"
_RECOMMENDATIONS = "recommendations"


class ChoiceClient(Client):
    """Sends the comparisons that each choice implies. They reveal the row, so they need a disclosure floor of 1."""

    default_model = "none"
    as_written = AsWritten(columns=(OFFERED, CHOSEN))
    outputs = (_RECOMMENDATIONS,)

    def check(self, rows: Rows) -> None:
        spellings: dict[str, str] = {}
        for index, entry in enumerate(entries(rows.cells)):
            for item in entry.offer.items:
                if (other := spellings.setdefault(name_key(item), item)) != item:
                    problem = f"has {brief(item)}, and an earlier row {brief(other)}. Spell an item one way."
                    raise rows.cells.fault(index, OFFERED, problem)
            if len(spellings) > MAX_ITEMS:
                raise InputError(
                    f"{rows.cells.where(index)}: the items exceed the limit of {MAX_ITEMS}. Merge or drop some."
                )

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        cells, index = data.train.cells, instruction[PLACE]
        (entry,) = entries(cells.take([index]))
        assert entry.chosen is not None
        recommended = entry.offer.best(instruction[RANKING])
        regret = entry.regret(recommended)
        outcome = {
            "comparisons": entry.offer.comparisons(entry.chosen),
            "push": difference(entry.chosen, recommended),
            "is_mistake": recommended != entry.chosen if regret is None else regret > 0,
            "regret": regret,
            "next": _next_choice(cells, index + 1),
        }
        return Reply({OUTCOME: outcome}, examples=1)

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """The shares of the logged choices that the present ranking makes too."""
        metrics = {}
        for name, rows in {
            "agreement": data.train,
            "validation_agreement": data.validation,
            "test_agreement": data.test,
        }.items():
            answered = [entry for entry in entries(rows.cells) if entry.chosen is not None]
            if answered:
                metrics[name] = fmean(entry.offer.best(instruction[RANKING]) == entry.chosen for entry in answered)
        return metrics

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        splits = [split.cells for split in (data.train, data.validation, data.test)]
        rows = sorted(
            (number + 1, offered, chosen, _as_cell(entry.offer.best(instruction[RANKING])))
            for cells in splits
            for number, offered, chosen, entry in zip(
                cells.rows.tolist(), cells.texts(OFFERED), cells.texts(CHOSEN), entries(cells), strict=True
            )
        )
        columns = dict(zip(("row", OFFERED, CHOSEN, "recommended"), zip(*rows, strict=True), strict=True))
        Table("", columns).write_csv(data.own_folder(folder / _RECOMMENDATIONS) / "recommendations.csv")


def open_log(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """Answers the server's first question: which items are there, and where is the first choice?"""
    if not data.floor.admits(1, "each choice in its log"):
        return {OPENING: None}
    items = {item for entry in entries(data.train.cells) for item in entry.offer.items}
    return {OPENING: {"items": sorted(items), "next": _next_choice(data.train.cells, 0)}}


def _next_choice(cells: Written, start: int) -> Any:
    """The next choice's index among this client's rows and its row in the source, or None at the end."""
    indices = (index for index in range(start, len(cells)) if cells.take([index]).values(CHOSEN) != [None])
    return next(([index, int(cells.rows[index])] for index in indices), None)


def _as_cell(action: Action) -> str:
    """Write an action as a cell that a log could hold."""
    is_plain = all(count == 1 and not set(item) & set(";|[{") for item, count in action.items())
    return "; ".join(action) if is_plain and action else json.dumps(action, ensure_ascii=False)
