"""What xFedAlign and its baselines share, so that all are measured, written out and shown on equal terms."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from fedsim import Ask, Cell, Exhibit, Model, NewRows, Part, Parts, Round, SettingError, Weights, Wrapper
from fedsim.clients.explaining import answers, checking
from fedsim.clients.explaining.answers import Maps
from fedsim.clients.explaining.site import ASKED, TABLES, layout_of
from fedsim.clients.explaining.tables import Array, drifts, leading, leanings, normalise
from fedsim.strategies.xfedalign import files, showing
from fedsim.strategies.xfedalign.check import Check
from fedsim.strategies.xfedalign.findings import Findings, directions_of
from fedsim.strategies.xfedalign.poisoning import Poisoning
from fedsim.toolkit.options import Count, import_optional
from fedsim.toolkit.training import Estimator

MapsOption = Annotated[
    Maps,
    Field(
        description="The ranking that the deletion and insertion AUCs evaluate: the table times the input, the "
        "`class` table alone, the `reasons` of `predict --explain`, or a control that needs no table."
    ),
]
Measure = Annotated[
    Annotated[int, Field(ge=0)] | Literal["auto"],
    Field(
        description="How many sites send their full tables and measures at the end. `auto` is all, up to 200, "
        "but none in a deployment with `epsilon`. Under secure aggregation it is a cohort's size, and at least 20."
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
_SUMMED_SITES = 20
_CHECKED_OF_MANY = 16


class Explainer(Wrapper):
    """A subclass says where a site's own table comes from, and how the tables are brought together."""

    outputs = files.NAMES
    queries = {  # noqa: RUF012
        "explaining table": answers.send_table,
        "explaining table to sum": answers.send_table_to_sum,
        "explaining check": checking.send_check,
        "explaining measures": answers.send_measures,
    }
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
        self.layout = layout_of(round.model)
        if self.maps == "gradients" or self.source()["source"] == "gradients":
            _check_gradients(round.model)
        super().setup(round)
        if not self.has_global_model:
            raise SettingError("strategy.base", "it has no global model to explain. Name another, such as fedavg.")
        self.shape = len(self.layout.classes), self.layout.count
        fitting = min(max(_MEASURED_ENTRIES // (self.shape[0] * self.shape[1]), 2), _MEASURED_SITES)
        count = fitting if self.measure == "auto" else self.measure
        if round.has_secure_sum:
            count = self._summed_count(round)
        count = min(count, len(round.clients))
        self.check_size(count, "strategy.measure")
        chosen = np.sort(round.rng("measured sites").permutation(len(round.clients))[:count])
        self._panel = [round.clients[number] for number in chosen.tolist()]
        self.measured = self._panel if self.measure else []
        # A personalised base has its clients described in every evaluation, long before anything is found.
        self.findings = Findings(self.layout, normalise(np.zeros(self.shape)), np.full(self.shape, np.nan))

    def _summed_count(self, round: Round) -> int:
        if self.measure in ("auto", 0):
            return max(round.clients_per_round, _SUMMED_SITES)
        if int(self.measure) < round.clients_per_round:
            problem = (
                f"secure aggregation hides a table among a cohort of {round.clients_per_round:,} sites, not "
                f"{self.measure}"
            )
            raise SettingError("strategy.measure", f"{problem}. Raise it, or remove it.")
        return int(self.measure)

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
        found = self.findings = self.gather(round, ask)
        if self.poisoning:
            clean, aligned = self.bring_together(round, found.own, honest=True)
            found.metrics |= self.poisoning.harm(found.table, clean)
            if aligned:
                found.metrics["poison_drift"] = found.metrics["drift"] - drifts(np.stack([*aligned.values()])).mean()
        round.record(**found.metrics, **found.check.metrics())

    def query(self, round: Round, site: str, asked: Parts) -> Parts:
        """A site explains the model that it would be evaluated with."""
        return self.instruct_evaluation(round, site) | {ASKED: asked | {"word_rows": self.word_rows}}

    def gather(self, round: Round, ask: Ask) -> Findings:
        """The tables of the final model, and how good they are."""
        found = self._gather_sums(round, ask) if round.has_secure_sum else self._gather_tables(round, ask)
        columns, asked = self.check_query(found)
        instructions = {site: self.query(round, site, {"columns": columns}) | asked for site in found.sites}
        replies = ask("explaining check", instructions, {"check": _summed(checking.blank(len(columns)))})
        if replies.clients:
            found.check = Check.of(columns, replies.part("check").sum())
        if found.own:
            self._gather_measures(round, ask, found)
            found.sum_up()
        return found

    def check_query(self, found: Findings) -> tuple[list[int], Parts]:
        """The columns to shuffle, and the table to check. Of very many columns, only the table's first are shuffled."""
        first = leading(found.table.mean(axis=0) - ~self.layout.is_column, _CHECKED_OF_MANY)
        tables = {"table": found.table, "directions": np.nan_to_num(found.directions).astype(np.int8)}
        return (
            self.layout.shuffled or first[self.layout.is_column[first]].tolist(),
            {TABLES: {name: torch.from_numpy(values) for name, values in tables.items()}},
        )

    def findings_from_sums(self, round: Round, sums: Weights) -> Findings:
        table, _ = self.bring_together(round, {"": normalise(sums["sizes"].numpy())}, honest=False)
        found = Findings(self.layout, table, directions_of(sums["leanings"].numpy(), self.layout))
        sites, agreement = sums["agreement"].tolist()
        found.metrics |= {"agreement": agreement / sites} if sites else {}
        return found

    def _gather_sums(self, round: Round, ask: Ask) -> Findings:
        shapes = {"sizes": self.shape, "leanings": (2, *self.shape), "agreement": (2,)}
        like = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        instructions = {site: self.query(round, site, self.source()) for site in self.measured}
        replies = ask("explaining table to sum", instructions, {"table": _summed(like)})
        found = self.findings_from_sums(round, replies.part("table").sum() if replies.clients else like)
        found.sites = replies.clients
        return found

    def _gather_tables(self, round: Round, ask: Ask) -> Findings:
        like = {
            "sizes": torch.zeros(self.shape, dtype=torch.float64),
            "directions": torch.zeros(self.shape, dtype=torch.int8),
            "held": torch.zeros(self.shape[0], dtype=torch.bool),
        }
        instructions = {site: self.query(round, site, self.source()) for site in self.measured}
        replies = ask("explaining table", instructions, {"table": Part(like), answers.METRICS: Part()})
        tables = replies.part("table").each()
        own = {site: normalise(table["sizes"].numpy()) for site, table in tables.items()}
        held = {site: table["held"].numpy() > 0 for site, table in tables.items()}
        votes = {site: leanings(own[site], tables[site]["directions"].sign().numpy()) for site in own}
        table, aligned = self.bring_together(round, own, honest=False)
        directions = directions_of(sum(votes.values(), np.zeros((2, *self.shape))), self.layout)
        own_directions = {site: directions_of(vote, self.layout) for site, vote in votes.items()}
        found = Findings(self.layout, table, directions, own, aligned, own_directions, held, list(own))
        for site, metrics in replies.part(answers.METRICS).each().items():
            found.add_metrics(site, metrics)
        return found

    def _gather_measures(self, round: Round, ask: Ask, found: Findings) -> None:
        instructions = {}
        tensors, rng = [torch.from_numpy(table) for table in found.aligned.values()], round.rng("tables to score")
        for (site, table), own in zip(found.aligned.items(), tensors, strict=True):
            sample = torch.stack([tensors[index] for index in rng.permutation(len(tensors))[:_TABLES_SCORED]])
            top = np.unique(leading(np.concatenate([found.table, table]), _NAMED_PER_CLASS))
            unnamed = top[self.layout.is_word[top]].tolist() if self.layout.texts else []
            asked = {"maps": self.maps, "unnamed": unnamed} | self.extra_measures()
            instructions[site] = self.query(round, site, asked) | {TABLES: {"own": own, "sample": sample}}
        expects = {
            answers.METRICS: Part(),
            "membership": _summed(torch.zeros(3, dtype=torch.int64)),
            "changes": Part(torch.zeros(2, self.layout.count, dtype=torch.float64)),
            "words": Part(),
        }
        replies = ask("explaining measures", instructions, expects)
        metrics, changes, words = (replies.part(name).each() for name in (answers.METRICS, "changes", "words"))
        for site in replies.clients:
            found.add_metrics(site, metrics[site])
            found.add_words(site, words[site])
            found.changes[site] = changes[site].numpy()
        if replies.clients:
            found.add_membership(*replies.part("membership").sum().long().tolist())

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        found = self.findings
        verdict = {"disagrees": "yes" if client in found.disagreeing else "no"} if client in found.shifts else {}
        return {**super().describe(round, client), **found.by_site.get(client, {}), **verdict}

    def report(self, round: Round) -> Sequence[Exhibit]:
        found = self.findings
        return [
            *showing.exhibits(found, " ".join(self.coverage(round)), self.word_rows, self.maps),
            *super().report(round),
        ]

    def coverage(self, round: Round) -> Iterator[str]:
        """Sentences on whose rows the tables rest on."""
        if (count := len(self.findings.sites)) < len(round.clients):
            yield (
                f"{count:,} of the {len(round.clients):,} sites were measured; strategy.measure sets how many are "
                "asked, and a real site needs privacy.min_count rows."
            )
        if round.has_secure_sum:
            yield (
                "Under secure aggregation the global table is a mean, which one site can distort, and the server has "
                "no site's own table, drift or words."
            )

    def export(self, round: Round, folder: Path) -> None:
        super().export(round, folder)
        files.write(self.findings, folder)

    def explain(self, round: Round, rows: NewRows) -> dict[str, Any]:
        return files.explain_rows(self.layout, rows)


def _summed(like: torch.Tensor | Weights) -> Part:
    return Part(like, "sum", weighted=False)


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
