"""What xFedAlign and its baselines share, so that all are measured, written out and shown on equal terms."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from fedsim import Ask, Cell, Exhibit, Model, NewRows, Part, Parts, Round, SettingError, Wrapper
from fedsim.clients.explaining import answers
from fedsim.clients.explaining.answers import TABLES, Maps
from fedsim.clients.explaining.site import ASKED, layout_of
from fedsim.clients.explaining.tables import Array, drifts, leading, normalise
from fedsim.strategies.xfedalign import files, showing
from fedsim.strategies.xfedalign.findings import Findings
from fedsim.strategies.xfedalign.poisoning import Poisoning
from fedsim.toolkit.options import Count, import_optional
from fedsim.toolkit.training import Estimator

MapsOption = Annotated[
    Maps,
    Field(
        description="What deletion and insertion score: the table times the input, the `class` table alone, "
        "or a control that needs no table."
    ),
]
Measure = Annotated[
    Annotated[int, Field(ge=0)] | Literal["auto"],
    Field(
        description="How many sites send their full tables and measures at the end. `auto` is all, up to 200, "
        "but none in a deployment with `epsilon`."
    ),
]
WordRows = Annotated[
    Count,
    Field(description="A site reveals a word only if this many of its texts have it, or `privacy.min_count` if more."),
]
_MEASURED_SITES, _MEASURED_ENTRIES = 200, 5_000_000
_MOST_ENTRIES = 100_000_000
_NAMED_PER_CLASS = 128
_TABLES_SCORED = 8


class Explainer(Wrapper):
    """A subclass says where a site's own table comes from, and how the tables are brought together."""

    outputs = files.NAMES
    queries = {"explaining table": answers.send_table, "explaining measures": answers.send_measures}  # noqa: RUF012
    reads_each_later = True
    not_checkpointed = ("_*", "layout", "shape", "measured", "findings", "fitting", "poisoning")
    poisoning: Poisoning | None = None

    def __init__(
        self, maps: MapsOption = "example", measure: Measure = "auto", word_rows: WordRows = 5, **options: Any
    ) -> None:
        super().__init__(**options)
        self.maps, self.measure, self.word_rows = maps, measure, word_rows

    @abstractmethod
    def source(self) -> Parts:
        """The settings of the query for a site's own table."""

    def bring_together(self, round: Round, own: dict[str, Array], honest: bool) -> tuple[Array, dict[str, Array]]:
        """The global table and each site's final one; if `honest`, as they would be without poisoning."""
        return normalise(sum(own.values(), np.zeros(self.shape))), own

    def extra_measures(self) -> Parts:
        """More settings for the query for a site's measures."""
        return {"local_steps": 0}

    def setup(self, round: Round) -> None:
        if round.model is None:
            raise ValueError("it needs the model and the data's columns, which Flower's own loop does not give")
        _check_explainable(round.model)
        if self.maps == "gradients" or self.source()["source"] == "gradients":
            _check_gradients(round.model)
        super().setup(round)
        if not self.has_global_model:
            raise SettingError("strategy.base", "it has no global model to explain. Name another, such as fedavg.")
        self.layout = layout_of(round.model)
        self.shape = len(self.layout.classes), self.layout.count
        fitting = min(max(_MEASURED_ENTRIES // (self.shape[0] * self.shape[1]), 2), _MEASURED_SITES)
        count = min(fitting if self.measure == "auto" else self.measure, len(round.clients))
        self.check_size(count, "strategy.measure")
        chosen = np.sort(round.rng("measured sites").permutation(len(round.clients))[:count])
        self.measured = [round.clients[number] for number in chosen.tolist()]
        # A personalised base has its clients described in every evaluation, long before anything is found.
        self.findings = Findings(self.layout, normalise(np.zeros(self.shape)), {}, {}, {}, np.zeros(self.shape))

    def check_size(self, sites: int, key: str) -> None:
        classes, features = self.shape
        if sites * classes * features > _MOST_ENTRIES:
            raise SettingError(
                key,
                f"{sites:,} tables of {classes:,} classes and {features:,} features pass the limit of "
                f"{_MOST_ENTRIES:,} entries. Lower it, or use fewer classes or features.",
            )

    def conclude(self, round: Round, ask: Ask) -> None:
        super().conclude(round, ask)
        found = self.findings = self._gather_tables(round, ask)
        self._gather_measures(round, ask)
        found.sum_up()
        if self.poisoning:
            clean, aligned = self.bring_together(round, found.own, honest=True)
            found.figures |= self.poisoning.harm(found.table, clean)
            if aligned:
                found.figures["poison_drift"] = found.figures["drift"] - drifts(np.stack([*aligned.values()])).mean()
        round.record(**found.figures)

    def query(self, round: Round, site: str, asked: Parts) -> Parts:
        """A site explains the model that it would be evaluated with."""
        return self.instruct_evaluation(round, site) | {ASKED: asked | {"word_rows": self.word_rows}}

    def _gather_tables(self, round: Round, ask: Ask) -> Findings:
        like = {
            "sizes": torch.zeros(self.shape, dtype=torch.float64),
            "directions": torch.zeros(self.shape, dtype=torch.int8),
            "held": torch.zeros(self.shape[0], dtype=torch.bool),
        }
        instructions = {site: self.query(round, site, self.source()) for site in self.measured}
        replies = ask("explaining table", instructions, {"table": Part(like), "figures": Part()})
        tables = replies.part("table").each()
        own = {site: normalise(table["sizes"].numpy()) for site, table in tables.items()}
        held = {site: table["held"].numpy() > 0 for site, table in tables.items()}
        leaning = sum((own[site] * tables[site]["directions"].sign().numpy() for site in own), np.zeros(self.shape))
        table, aligned = self.bring_together(round, own, honest=False)
        found = Findings(self.layout, table, own, aligned, held, np.sign(leaning))
        for site, figures in replies.part("figures").each().items():
            found.add_figures(site, figures)
        return found

    def _gather_measures(self, round: Round, ask: Ask) -> None:
        found, instructions = self.findings, {}
        tensors, rng = [torch.from_numpy(table) for table in found.aligned.values()], round.rng("tables to score")
        for (site, table), own in zip(found.aligned.items(), tensors, strict=True):
            sample = torch.stack([tensors[place] for place in rng.permutation(len(tensors))[:_TABLES_SCORED]])
            top = np.unique(leading(np.concatenate([found.table, table]), _NAMED_PER_CLASS))
            unnamed = top[self.layout.is_word[top]].tolist() if self.layout.texts else []
            asked = {"maps": self.maps, "unnamed": unnamed} | self.extra_measures()
            instructions[site] = self.query(round, site, asked) | {TABLES: {"own": own, "sample": sample}}
        expects = {
            "figures": Part(),
            "membership": Part(torch.zeros(3, dtype=torch.int64), "sum", weighted=False),
            "changes": Part(torch.zeros(2, self.layout.count, dtype=torch.float64)),
            "words": Part(),
        }
        replies = ask("explaining measures", instructions, expects)
        figures, changes, words = (replies.part(name).each() for name in ("figures", "changes", "words"))
        for site in replies.clients:
            found.add_figures(site, figures[site])
            found.add_words(site, words[site])
            found.changes[site] = changes[site].numpy()
        if replies.clients:
            found.add_membership(*replies.part("membership").sum().long().tolist())

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        found = self.findings
        verdict = {"disagrees": "yes" if client in found.disagreeing else "no"} if client in found.shifts else {}
        return {**super().describe(round, client), **found.by_site.get(client, {}), **verdict}

    def report(self, round: Round) -> Sequence[Exhibit]:
        return [*showing.exhibits(self.findings, len(round.clients), self.word_rows, self.maps), *super().report(round)]

    def export(self, round: Round, folder: Path) -> None:
        super().export(round, folder)
        files.write(self.findings, folder)

    def explain(self, round: Round, rows: NewRows) -> dict[str, Any]:
        return files.explain_rows(self.layout, rows)


def _check_explainable(model: Model) -> None:
    task = model.preparation.task
    if task == "none" or not model.names:
        raise SettingError("strategy", "it explains a model's predictions. Name a data.label and a model.")
    if task not in ("classification", "regression"):
        raise SettingError(
            "strategy",
            f"it explains one class or number for each row, which the task {task} does not predict. "
            "Name another strategy, or a data.label that is a class.",
        )


def _check_gradients(model: Model) -> None:
    if model.preparation.tokenized:
        raise SettingError(
            "strategy",
            "integrated gradients need inputs that are numbers, and this model reads tokens. "
            "Use xfedalign, and `maps` other than gradients.",
        )
    if isinstance(model.module, Estimator):
        raise SettingError("model", "an estimator has no gradients to integrate. Use linear or mlp.")
    import_optional("captum", "integrated gradients", extra="explain")
