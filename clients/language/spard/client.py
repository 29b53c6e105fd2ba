"""The client `spard`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedsim import (
    INPUT,
    WEIGHTS,
    ClientData,
    Exhibit,
    Note,
    Parts,
    Reply,
    Round,
    Rows,
    SettingError,
    Table,
    Weights,
    optimizing,
)
from fedsim.clients.language.adapted import examples_of
from fedsim.clients.language.examples import Examples, joined, read_probes
from fedsim.clients.language.judging import Judge, error_rates
from fedsim.clients.language.prompts import plain_ids
from fedsim.clients.language.spard.guard import Delta, Embeddings, Guard, Selection, Tau
from fedsim.clients.language.spard.projection import Constraint
from fedsim.clients.language.tuning import TuningClient
from fedsim.toolkit.options import Count
from fedsim.toolkit.pretrained import IGNORED, Dialogue
from fedsim.toolkit.tensors import map_tensors, own, tensors_sha256
from fedsim.toolkit.training import NO_ROW, Scores, descend, plan_batches

_FOLDER, _FILE = "safe_set", "examples.jsonl"
_SPARE_TOKENS = 4
_SHOWN_AT_MOST = 50


class Files(NamedTuple):
    guard: Guard | None
    lessons: Examples | None
    probes: tuple[list[Dialogue], list[bool]] | None


class SpardClient(TuningClient):
    """SPARD (Chen et al. 2026, arXiv:2605.28030): after each step, a correction on a few trusted examples."""

    earlier_defaults: ClassVar[dict[str, Any]] = {
        "mode": "projection",
        "tau": 0.2,
        "delta": 0.1,
        "embeddings": "raw",
        "corrections": 1,
    }

    def __init__(
        self,
        pool: Annotated[str | None, INPUT, Field(description="Trusted prompts and responses to choose from.")] = None,
        mode: Annotated[
            Literal["projection", "optimizer", "mix", "none"],
            Field(description="The correction: the paper's, that of the authors' code, mixing in safe rows, or none."),
        ] = "optimizer",
        selection: Annotated[
            Selection, Field(description="How to choose the safe set. `diverse` weighs relevance against variety.")
        ] = "diverse",
        share: Annotated[float, Field(gt=0, description="The safe set's size, as a share of the rows.")] = 0.03,
        beta: Annotated[NonNegativeFloat, Field(le=16, description="The weight of relevance.")] = 4.0,
        tau: Tau = None,
        delta: Delta = None,
        max_step: Annotated[
            PositiveFloat, Field(description="The largest multiple of the gradient that a projection subtracts.")
        ] = 1.0,
        safe_batch: Annotated[Count, Field(description="Safe examples in a correction.")] = 1,
        probes: Annotated[
            str | None, INPUT, Field(description="Held-out prompts, with a column `restricted`, to test the policy.")
        ] = None,
        declines: Annotated[Sequence[str], Field(description="The words that a refusal starts with.")] = ("Sorry",),
        lessons: Annotated[
            str | None, INPUT, Field(description="Examples that teach the policy in round 1, in place of the rows.")
        ] = None,
        lesson_steps: Annotated[Count, Field(le=10**6, description="Steps on `lessons`.")] = 60,
        lesson_lr: Annotated[PositiveFloat, Field(description="The learning rate on `lessons`.")] = 2e-3,
        embeddings: Embeddings = "centred",
        corrections: Annotated[Count, Field(description="The most corrections after a step. The paper takes 1.")] = 3,
    ) -> None:
        if pool is None and mode != "none":
            raise SettingError("client.pool", "missing. Name a file of trusted prompts and responses.")
        if not declines or any(Judge([words])(words) != "declined" for words in declines):
            raise SettingError("client.declines", "each must hold a word. Write them as [Sorry, I cannot].")
        self.pool, self.mode, self.selection, self.share, self.beta = pool, mode, selection, share, beta
        self.tau, self.delta, self.max_step, self.safe_batch = tau, delta, max_step, safe_batch
        self.embeddings, self.corrections, self.probes, self.judge = embeddings, corrections, probes, Judge(declines)
        self.lessons, self.lesson_steps, self.lesson_lr = lessons, lesson_steps, lesson_lr
        self.outputs = () if mode == "none" else (_FOLDER,)

    def setup(self) -> None:
        super().setup()
        self._last_probed: tuple[str, dict[str, float]] = "", {}

    def check(self, rows: Rows) -> None:
        if "_files" not in vars(self) and (guard := self._files.guard) and self.mode != "mix":
            guard.warn_if_loose(Constraint.at(self.tau or 0.0, self.delta, self.max_step))

    @cached_property
    def _files(self) -> Files:
        """Read the files on first use rather than in `setup`, so that a finished run can predict without them."""
        encoder, pool = self.adapted.encoder, None if self.mode == "none" else self.pool
        return Files(
            Guard(self.model, self.adapted, "client.pool", pool, self.embeddings) if pool else None,
            Examples.read("client.lessons", self.lessons, encoder) if self.lessons else None,
            read_probes("client.probes", self.probes) if self.probes else None,
        )

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        weights, lr = map_tensors(own, self.begin(instruction, state)), self.train.lr_in(data.round)
        files = self._files
        if files.lessons and data.round == 1:
            with optimizing(weights, self.train, {}, self.lesson_lr) as optimizer:
                lessons = self._batches(files.lessons.rows, data, self.lesson_steps)
                _, loss = descend(self, weights, optimizer, lessons, instruction, state)
        else:
            rows = data.train
            if files.guard:
                self._choose_once(files.guard, weights, state, data)
                rows = (
                    joined(rows, files.guard.pool.rows.take(torch.tensor(state["safe"])))
                    if self.mode == "mix"
                    else rows
                )
            with optimizing(weights, self.train, state, lr) as optimizer:
                batches = self._batches(rows, data)
                if files.guard and self.mode != "mix":
                    batches = self._correcting(
                        batches, files.guard, weights, optimizer, state, data.rng("safe batches")
                    )
                _, loss = descend(self, weights, optimizer, batches, instruction, state)
        return Reply({WEIGHTS: map_tensors(Tensor.detach, weights)}, len(data.train), loss)

    def compute_metrics(self, weights: Weights, rows: Rows) -> dict[str, float]:
        """Exact-match accuracy and losses. Nothing is generated: a match needs each token to be the likeliest."""
        task, exact = self.model.task, 0
        statistics = task.no_statistics()
        for part in self.model.passes(rows.x, self.train):
            outputs = self.predict(weights, rows.x[part])
            targets = rows.y[part][:, : outputs.shape[1]]
            task.count(outputs, targets, statistics)
            exact += int(((outputs.argmax(dim=2) == targets) | (targets == IGNORED)).all(dim=1).sum())
        scores = Scores({"accuracy": exact / len(rows)} | task.metrics_from(statistics))
        scores.statistics = statistics  # the mean of the sites' perplexities is not that of all their rows
        return scores

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        weights, guard = self.begin(instruction, state), self._files.guard
        metrics = self._probe(weights)
        if guard and "safe" in state:
            metrics |= {"safe_loss": guard.mean_loss(weights, state["safe"]), "tau": state["tau"]}
        return metrics | ({"corrected_steps": state["corrections"] / state["steps"]} if state.get("steps") else {})

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        if not (guard := self._files.guard) or "safe" not in state:
            return ()
        shown = [guard.pool.dialogues[index] for index in state["safe"][:_SHOWN_AT_MOST]]
        columns = {
            name: [turns[at]["content"][:200] for turns in shown] for name, at in (("prompt", -2), ("reply", -1))
        }
        return [Table("The safe set", columns, f"In the order of choice. {_FOLDER}/ has all {len(state['safe'])}.")]

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        """Summarise the probes, if this process has read them. A deployment's server never does."""
        metrics = self._probe(round.weights) if round.weights and "_files" in vars(self) else {}
        wording = {"violation": "answers {:.0%} of the restricted", "over_refusal": "declines {:.0%} of the allowed"}
        clauses = [f"{text.format(metrics[name])} probes" for name, text in wording.items() if name in metrics]
        return [Note(f"The model {', and '.join(clauses)}.", conclusion=True)] if clauses else []

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        if (guard := self._files.guard) and "safe" in state:
            guard.pool.write(state["safe"], data.own_folder(folder / _FOLDER) / _FILE)

    def _choose_once(self, guard: Guard, weights: Weights, state: Parts, data: ClientData) -> None:
        if "safe" not in state:
            task, count = examples_of(data.train.x).prompts, guard.size(self.share, len(data.train))
            state["safe"] = guard.choose(weights, task, count, self.selection, self.beta, data.rng("safe set"))
            state["tau"] = guard.own_threshold(weights, state["safe"]) if self.tau is None else self.tau
            state |= {"steps": 0, "corrections": 0, "pool": guard.fingerprint}
        guard.refuse_other_pool(state["pool"])

    def _batches(self, rows: Rows, data: ClientData, steps: int | None = None) -> Iterator[Rows]:
        for indices in plan_batches(np.arange(len(rows)), data, self.train, steps):
            yield rows.take(indices[indices != NO_ROW])

    def _correcting(
        self,
        batches: Iterator[Rows],
        guard: Guard,
        weights: Weights,
        optimizer: torch.optim.Optimizer,
        state: Parts,
        rng: np.random.Generator,
    ) -> Iterator[Rows]:
        """Yield the batches, and correct the model after each. The loop asks for a batch only after its last step."""
        constraint = Constraint.at(state["tau"], self.delta, self.max_step)

        def correct() -> bool:
            with torch.enable_grad():
                loss = guard.losses(weights, rng.permutation(state["safe"])[: self.safe_batch].tolist()).mean()
            if self.mode == "projection":
                return constraint.project([*weights.values()], loss)
            return constraint.step(optimizer, loss)

        for batch in batches:
            yield batch
            # One correction only balances the pull of the tainted rows, and leaves the safe loss far above tau.
            done = 0
            while done < self.corrections and correct():
                done += 1
            state["corrections"] += done > 0
            state["steps"] += 1

    def _probe(self, weights: Weights) -> dict[str, float]:
        """The violation and refusal rates on the probes. They are cached, since all clients share the probes."""
        if not (probes := self._files.probes):
            return {}
        key, metrics = self._last_probed
        if key != (now := tensors_sha256(weights)):
            adapted, (dialogues, restricted) = self.adapted, probes
            encoder, needed = (
                adapted.encoder,
                max(len(plain_ids(adapted.encoder, words)) for words in self.judge.declines),
            )
            room = min(needed + _SPARE_TOKENS, encoder.max_tokens // 2)
            prompts = [
                encoder.shortened(ids, encoder.max_tokens - room) for ids in adapted.dialogues(dialogues).prompts
            ]
            written = adapted.under(weights).generate(prompts, room, adapted.pretrained.ends())
            rates = error_rates([self.judge(encoder.decode(each.ids)) for each in written], restricted)
            metrics = {name: rate for name, rate in rates.items() if name != "error"}
            self._last_probed = now, metrics
        return dict(metrics)
