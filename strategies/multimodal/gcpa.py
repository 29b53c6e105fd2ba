"""One shared space for the clients' encoders: Achara et al. 2026 (arXiv:2602.06205)."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedsim import (
    Answer,
    Ask,
    Chart,
    Exhibit,
    InputError,
    Note,
    Part,
    Parts,
    Round,
    RunError,
    Step,
    SteppedStrategy,
    Steps,
    Table,
    Weights,
)
from fedsim.clients.multimodal.gcpa import client as site
from fedsim.clients.multimodal.gcpa import scoring
from fedsim.clients.multimodal.gcpa.correction import Recipe, Trainer, drift, unit
from fedsim.clients.multimodal.gcpa.procrustes import consensus_of, gcca, procrustes, relative_change, residual
from fedsim.clients.multimodal.gcpa.universe import FOLDER, Universe, with_correction
from fedsim.toolkit.options import Count

logger = logging.getLogger("fedsim")

Method = Literal["gcpa", "gpa", "pairwise", "gcca", "gcca-ridge", "none"]
MAX_ENCODERS, MAX_VALUES = 32, 2**28
_FILE, _RIDGE, _CHECKS_A_ROUND, _ROWS_A_DIRECTION = "retrieval.csv", 1e-3, 5, 4


class Gcpa(SteppedStrategy):
    """Aligns the clients' encoders in one shared space (GCPA, Achara et al. 2026, arXiv:2602.06205).

    Round 1 gathers the standardised embeddings. Each later round is one iteration of generalized Procrustes analysis,
    until that converges. The server then trains the correction in the remaining rounds.
    """

    client = "gcpa"
    has_global_model = False
    outputs = (FOLDER, _FILE)
    queries: Mapping[str, Answer] = {site.OPENING: site.open_spaces, site.HELD_OUT: site.send_held_out}
    reads_each_later = True

    def __init__(
        self,
        method: Annotated[
            Method, Field(description="`gpa` leaves out the correction; the rest are baselines.")
        ] = "gcpa",
        width: Annotated[
            Count | None, Field(description="The universe's dimensions, unless an encoder is narrower.")
        ] = None,
        iterations: Annotated[Count, Field(description="The most iterations of GPA.")] = 100,
        tolerance: Annotated[
            float, Field(ge=0, description="GPA ends when the mean embeddings' relative change is below this.")
        ] = 1e-8,
        tau: Annotated[float, Field(ge=0, description="τ, the correction's drift that is not penalised.")] = Recipe.tau,
        penalty: Annotated[
            float, Field(ge=0, description="λ, the weight of the penalty on further drift.")
        ] = Recipe.penalty,
        steps: Annotated[int, Field(ge=0, description="The most training steps of the correction.")] = Recipe.steps,
        batch_size: Annotated[Count, Field(description="The correction's batch size.")] = Recipe.batch_size,
        lr: Annotated[float, Field(gt=0, description="The correction's learning rate.")] = Recipe.lr,
    ) -> None:
        self.method, self.width, self.iterations, self.tolerance = method, width, iterations, tolerance
        self.recipe = asdict(Recipe(tau, penalty, steps, batch_size, lr))
        self.names: list[str] = []
        self.held: dict[str, list[str]] = {}
        self.rows: dict[str, int] = {}
        self.mapped: Weights = {}
        """Each encoder's latest Z R, so that one that misses a round still counts."""
        self.consensus: Tensor | None = None
        self.iterated, self.is_aligned = 0, False
        self.settled: set[str] = set()
        """The encoders that have been fitted since the consensus last moved."""
        self.projections: Weights = {}
        self.training: dict[str, Any] = {}
        self.pairs: list[dict[str, Any]] = []

    def defaults(self) -> dict[str, Any]:
        return {"rounds": 1000, "evaluate.every": 0}

    def select(self, round: Round) -> Sequence[str]:
        if not self.names:
            self._open(round)
        return super().select(round)

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        held = self.held.get(client, [])
        own = {name: self.projections[name] for name in held if name in self.projections}
        parts: Parts = {site.HELD: held, site.SLOTS: self._slots, site.SHARES_SPACE: self.method != "pairwise"}
        return parts | ({site.PROJECTIONS: own} if own else {})

    def steps(self, round: Round) -> Steps:
        if self.is_aligned:
            yield Step({}, {})
            self._correct(round)
            return None
        fit = {site.WIDTH: self.width} | ({} if self.consensus is None else {site.CONSENSUS: self.consensus})
        mapped = Part(self._blank("train"), weighted=False)
        updates = yield Step(lambda client: self.instruct_evaluation(round, client) | fit, {site.MAPPED: mapped})
        arrived = self._by_encoder(updates.part(site.MAPPED).each())
        self.mapped = {name: (self.mapped | arrived)[name] for name in self.names if name in self.mapped | arrived}
        spaces = list(self.mapped.values())
        if self.method in ("gcpa", "gpa"):
            self._iterate(round, set(arrived))
        elif len(spaces) == len(self.names) or round.number > self.iterations:
            self.is_aligned = True
            if self.method.startswith("gcca"):
                found = gcca(spaces, _RIDGE if self.method == "gcca-ridge" else None)
                self.projections = dict(zip(self.mapped, found, strict=True))
                self.mapped = {name: space @ self.projections[name] for name, space in self.mapped.items()}
        if self.is_aligned and self.method != "gcpa":
            round.stop()
        return None

    def conclude(self, round: Round, ask: Ask) -> None:
        """Evaluate on the held-out items. They reach the server only now, so nothing has been fitted to them."""
        splits = [split for split in site.SPLITS[1:] if self.rows.get(split)]
        if not self._is_done(round):
            logger.warning("The alignment is unfinished after %d rounds. Raise `rounds`, and resume.", round.number)
        present = {c: self.instruct_evaluation(round, c) for c, held in self.held.items() if held[0] in self.mapped}
        blank = {split: self._blank(split) for split in site.SPLITS[1:]}
        answers = ask(site.HELD_OUT, present, {site.HELD_OUT: Part(blank), "labels": Part()})
        if not splits or not answers.clients:
            return
        sent, labels = answers.part(site.HELD_OUT).each(), answers.part("labels").each()[answers.clients[0]]
        for split in reversed(splits):  # the test metrics come first, and fill the table
            vectors = self._by_encoder({client: own[split] for client, own in sent.items()})
            if len(vectors) < 2:
                return
            pairs = self._score(vectors, labels.get("train", []), labels.get(split, []))
            metrics = {"rank1": fmean(pair["rank1"] for pair in pairs), "worst_rank1": min(p["rank1"] for p in pairs)}
            metrics |= {name: fmean(p[name] for p in pairs) for name in ("rank10", "stitching") if name in pairs[0]}
            metrics["drift"] = fmean(
                float(drift(unit(self._corrected(own)), unit(own)).mean()) if self.training else 0.0
                for own in vectors.values()
            )
            round.record(**{("" if split == "test" else f"{split}_") + name: value for name, value in metrics.items()})
            self.pairs = pairs if split == splits[-1] else self.pairs

    def report(self, round: Round) -> Sequence[Exhibit]:
        if not self.pairs:
            return []
        items, worst = self.rows["test"] or self.rows["validation"], min(self.pairs, key=lambda pair: pair["rank1"])
        story = (
            f"With the method {self.method}, an item seen by one of {len(self.mapped)} encoders is found first among "
            f"{items:,} held-out items of another in {fmean(pair['rank1'] for pair in self.pairs):.1%} of queries; "
            f"chance is {1 / items:.2%}. The worst pair, {worst['from']} to {worst['to']}, has {worst['rank1']:.1%}."
        )
        found = {(pair["from"], pair["to"]): pair["rank1"] for pair in self.pairs}
        columns = {f"to {target}": [found.get((source, target)) for source in self.mapped] for target in self.mapped}
        chart = Chart("Rank-1 retrieval", {"from": list(self.mapped)} | columns, "For each ordered pair.", "heatmap")
        return [Note(story, conclusion=True), chart, self._table()]

    def export(self, round: Round, folder: Path) -> None:
        if self.training:
            Universe({}, self.training["best"]).save(folder / FOLDER)
        if self.pairs:
            self._table().write_csv(folder / _FILE)

    @property
    def _slots(self) -> int:
        return max(map(len, self.held.values()), default=0)

    def _blank(self, split: str) -> Tensor:
        return torch.zeros(self._slots, self.rows.get(split, 0), self.width or 0, dtype=torch.float64)

    def _by_encoder(self, stacks: Mapping[str, Tensor]) -> Weights:
        found = {n: stack[slot].clone() for c, stack in stacks.items() for slot, n in enumerate(self.held[c])}
        return {name: found[name] for name in self.names if name in found}

    def _open(self, round: Round) -> None:
        asked: dict[str, Parts] = {client: {"clients": len(round.clients)} for client in round.clients}
        answers = round.ask(site.OPENING, asked, {site.OPENING: Part()})
        for client, reason in answers.dropped.items():
            raise RunError(f"client {client} did not list its encoders: {reason}.")
        openings = answers.part(site.OPENING).each()
        self.names, self.rows = (openings[round.clients[0]][key] for key in ("names", "rows"))
        self.held = {client: list(opening["widths"]) for client, opening in openings.items()}
        count, rows = len(self.names), self.rows["train"]
        if len(round.clients) > count:
            raise InputError(
                f"partition: there are {len(round.clients)} clients for {count} encoders, and a client is an encoder. "
                f"Set partition.clients to at most {count}."
            )
        narrowest = min(width for opening in openings.values() for width in opening["widths"].values())
        self.width = width = min(self.width or narrowest, narrowest)
        if count > MAX_ENCODERS or count * rows * width > MAX_VALUES:
            raise InputError(
                f"data.source: {count} encoders with {rows:,} rows of {width} numbers exceed the limits of "
                f"{MAX_ENCODERS} encoders and {MAX_VALUES:,} numbers. Use fewer of them, or lower strategy.width."
            )
        if rows <= width:
            raise InputError(
                f"strategy.width: {rows} training rows cannot fill {width} directions. Lower it, or give more rows."
            )
        if rows < _ROWS_A_DIRECTION * width:
            logger.warning("%d training rows are few for %d directions. Lower strategy.width.", rows, width)
        if count == 2 and self.method == "gcpa":
            logger.warning("The correction is meant for three or more encoders. Compare it with strategy.method=gpa.")

    def _iterate(self, round: Round, arrived: set[str]) -> None:
        spaces, before = list(self.mapped.values()), self.consensus
        if before is None:
            self.consensus = spaces[0]
            return
        self.consensus, self.iterated = consensus_of(spaces), self.iterated + 1
        has_moved = relative_change(before, self.consensus) >= self.tolerance
        self.settled = set() if has_moved else self.settled | arrived
        self.is_aligned = len(self.settled) == len(self.names) or self.iterated >= self.iterations
        round.record(residual=residual(spaces))

    def _trainer(self, round: Round) -> Trainer:
        return Trainer(list(self.mapped.values()), Recipe(**self.recipe), round.seed, self.training)

    def _correct(self, round: Round) -> None:
        trainer = self._trainer(round)
        for _ in range(_CHECKS_A_ROUND):
            if not trainer.is_done:
                round.record(correction_loss=trainer.advance())
        if trainer.is_done:
            round.stop()

    def _is_done(self, round: Round) -> bool:
        return self.is_aligned and (self.method != "gcpa" or bool(self.training and self._trainer(round).is_done))

    def _corrected(self, vectors: Tensor) -> Tensor:
        return with_correction(vectors, self.training.get("best"))

    def _score(self, vectors: Weights, labels: list[str], answers: list[str]) -> list[dict[str, Any]]:
        own = {name: self._corrected(each) for name, each in vectors.items()}
        pairs = {}
        for target in own:
            seen = {source: self._towards(source, own[source], target) for source in own if source != target}
            stitched = {}
            if scoring.has_classes(labels) and any(answers):
                stitched = scoring.stitching(self._corrected(self.mapped[target]), labels, seen, answers)
            for source, queries in seen.items():
                metrics = scoring.retrieval(queries, own[target]) | (
                    {"stitching": stitched[source]} if stitched else {}
                )
                pairs[source, target] = {"from": source, "to": target} | metrics
        return [pairs[source, target] for source, target in permutations(own, 2)]

    def _towards(self, source: str, vectors: Tensor, target: str) -> Tensor:
        """Map vectors to the target's space. Only the pairwise baseline needs this, since it has no shared space."""
        return vectors @ procrustes(self.mapped[source], self.mapped[target]) if self.method == "pairwise" else vectors

    def _table(self) -> Table:
        caption = "The share of queries whose item comes first, and among the first ten."
        if "stitching" in self.pairs[0]:
            caption += " Stitching is the accuracy of the second encoder's classifier on the first encoder's vectors."
        return Table("Each pair", {key: [pair[key] for pair in self.pairs] for key in self.pairs[0]}, caption)
