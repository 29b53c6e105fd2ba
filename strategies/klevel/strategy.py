"""Decentralized K-level optimization, after Zhang et al., ICML 2026.

Only the paper's abstract was at hand, so every formula and default is this project's own.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.torch
import torch
from pydantic import Field, PositiveFloat

from fedsim import (
    Answer,
    Ask,
    Cell,
    Client,
    Diverged,
    Exhibit,
    Note,
    Part,
    Parts,
    Round,
    RunError,
    SettingError,
    Updates,
    Weights,
)
from fedsim.clients.klevel.client import CENTRE, MEASURE, MESSAGE, STATUS, SUMMARY, KLevelClient, answer_summary
from fedsim.clients.klevel.hierarchy import Hierarchy
from fedsim.clients.klevel.problem import Problem, Scope
from fedsim.clients.klevel.problems import PROBLEMS
from fedsim.clients.klevel.recipe import Recipe, Variant
from fedsim.strategies.klevel import progress
from fedsim.strategies.peers import Peers, consensus_error
from fedsim.toolkit.data import Roster
from fedsim.toolkit.options import Count, Nested, Plugin, blaming
from fedsim.toolkit.randomness import keyed_globals
from fedsim.toolkit.tensors import own

logger = logging.getLogger("fedsim")

VARIABLES = "variables.safetensors"
_POINTS = "points"
Rates = PositiveFloat | list[PositiveFloat]


class KLevel(Peers):
    """Decentralized optimization of K nested problems over a graph, after Zhang et al. 2026.

    The server only relays the nodes' messages and measures their mean; `KLevelClient` has the iteration. The formulas
    and defaults are fedsim's own, since only the paper's abstract was available.
    """

    client = "klevel"
    not_checkpointed = ("_*",)
    outputs = (VARIABLES,)
    queries: Mapping[str, Answer] = {SUMMARY: answer_summary}
    reads_each_later = True

    def __init__(
        self,
        problem: Annotated[
            Any,
            Nested("problem", "weighting", PROBLEMS),
            Field(description=f"{', '.join(f'`{name}`' for name in PROBLEMS)} or `./file.py:Name`, with its options."),
        ],
        variant: Annotated[Variant, Field(description="The method, `vr`, or one of its baselines.")] = "vr",
        scope: Annotated[
            Scope | None,
            Field(description="Whether the nodes share the lower levels. Default: the problem's own scope."),
        ] = None,
        a: Annotated[float, Field(gt=0, le=1, description="The weight of a new batch in the gradient estimate.")] = 0.1,
        lr_y: Annotated[Rates, Field(description="The lower levels' step size. The top level uses `train.lr`.")] = 0.1,
        lr_z: Annotated[Rates, Field(description="The step size of the lower levels' linear systems.")] = 0.1,
        decay: Annotated[
            Count | None, Field(description="Steps shrink by (1 + t / decay)^(-1/3), and `a` by the square of that.")
        ] = None,
        first_batches: Annotated[int, Field(ge=1, le=10_000, description="Batches in a node's first estimate.")] = 1,
    ) -> None:
        self._make_problem: Callable[[], Any] = problem.build if isinstance(problem, Plugin) else problem
        self._scope = scope
        self._recipe = Recipe(variant, a, lr_y, lr_z, decay, first_batches)

    def defaults(self) -> dict[str, Any]:
        usual = {"rounds": 1000, "train.lr": 0.01, "train.batch_size": 16, "evaluate.every": 10}
        return usual | self._problem().defaults()

    def setup(self, round: Round) -> None:
        super().setup(round)
        hierarchy = self._hierarchy = self._build(round)
        if self._recipe.variant == "plugin" and not hierarchy.is_composition:
            raise SettingError(
                "strategy.variant", "plugin is for compositions, and this problem minimises at a lower level. Use dsgd."
            )
        self.origin = hierarchy.start
        self._blank = self._recipe.blank_message(hierarchy)
        self._optimum = self._find_optimum()
        self.start_observing(round, {_POINTS: hierarchy.start[: self._recipe.shared(hierarchy)]})
        self.evaluations = 0
        self.traces: progress.Traces = {}
        # A model that the nodes do not share is each node's own.
        index = hierarchy.model_level
        self.has_global_model = index is not None and index < len(self._means())
        self.personalised = index is not None and not self.has_global_model

    def equip(self, client: Client, round: Round) -> None:
        assert isinstance(client, KLevelClient)
        client.follow(self._build(round), self._recipe)

    def instruct(self, round: Round, client: str) -> Parts:
        mail = super().instruct(round, client)
        if self._recipe.variant == "centralized":
            mail[CENTRE] = self.observed[_POINTS][0].clone()
        return mail | ({MEASURE: True} if round.is_evaluated else {})

    def expects(self, round: Round) -> dict[str, Part]:
        return {MESSAGE: Part(self._blank), STATUS: Part()}

    def aggregate(self, updates: Updates) -> Weights | None:
        round, hierarchy = updates.round, self._hierarchy
        statuses = list(updates.part(STATUS).each().values())
        for status in statuses:
            if "stop" in status:
                raise (Diverged if status["diverged"] else RunError)(status["stop"])
        if self._recipe.variant == "centralized":
            self.start_observing(round, {_POINTS: updates.part(MESSAGE).mean()[0]})
            self.inboxes |= {node: (round.number, {}) for node in updates.clients}
            round.edge_bytes = len(updates) * self._blank.nbytes
        else:
            self.observe(round, self.relay(updates, MESSAGE), {_POINTS: updates.part(MESSAGE).stacked()[:, 0]})
        self.evaluations += sum(status["evaluations"] for status in statuses)
        self._record(round, [status["measured"] for status in statuses if "measured" in status])
        if not self.has_global_model or (index := hierarchy.model_level) is None:
            return None
        means = hierarchy.variables.tensors(index, self._means()[index])
        return {name: mean - round.weights[name] for name, mean in means.items()}

    def conclude(self, round: Round, ask: Ask) -> None:
        """All nodes answer at one point, so that their answers differ by their rows alone."""
        problem, centre = self._hierarchy.problem, self.observed[_POINTS].mean(dim=0)
        if type(problem).summarize is not Problem.summarize and len(centre) == len(self.origin):
            answers = ask(SUMMARY, {node: {CENTRE: centre} for node in round.clients}, {SUMMARY: Part()})
            problem.conclude(answers.part(SUMMARY).each())

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return dict(self._at_the_mean(self._hierarchy.problem.describe, client))

    def report(self, round: Round) -> Sequence[Exhibit]:
        graph = () if self._recipe.variant == "centralized" else super().report(round)
        exhibits = [*self._at_the_mean(self._hierarchy.problem.report), *graph, *progress.charts(self.traces)]
        if progress.has_grown(self.traces):
            top = self._hierarchy.variables.names[0]
            doubt = f"The objective has grown over tenfold, so level 1 ({top}) may be diverging slowly. Lower train.lr."
            logger.warning("%s", doubt)
            exhibits.insert(0, Note(doubt, conclusion=True))
        return exhibits

    def export(self, round: Round, folder: Path) -> None:
        variables = self._hierarchy.variables
        tensors = {
            f"{variables.names[index]}.{name}".rstrip("."): own(tensor)
            for index, mean in enumerate(self._means())
            for name, tensor in variables.tensors(index, mean).items()
        }
        (folder / VARIABLES).write_bytes(safetensors.torch.save(tensors))

    def _problem(self) -> Problem:
        problem = self._make_problem()
        if not isinstance(problem, Problem):
            raise SettingError(
                "strategy.problem",
                f"{type(problem).__name__} is not a Problem. Subclass fedsim.clients.klevel.Problem.",
            )
        return problem

    def _build(self, round: Round) -> Hierarchy:
        """Build the problem. The server and the clients each do so, and the key gives them the same start."""
        with blaming("strategy.problem", "setting it up"), keyed_globals(round.seed, "problem"):
            problem = self._problem()
            given = {"nodes": Roster(round.clients), "model": round.model, "seed": round.seed, "dtype": round.dtype}
            vars(problem).update(given, scope=self._scope or problem.scope)
            if problem.scope not in ("global", "local"):
                raise ValueError(f"its scope is {problem.scope!r}. Make it 'global' or 'local'")
            return Hierarchy(problem)

    def _find_optimum(self) -> torch.Tensor | None:
        with blaming("strategy.problem", "finding its optimum"):
            optimum = self._hierarchy.problem.optimum()
            return None if optimum is None else self._hierarchy.variables.flatten(0, optimum).detach()

    def _means(self) -> Sequence[torch.Tensor]:
        return self._hierarchy.values(self.observed[_POINTS].mean(dim=0))

    def _at_the_mean(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        self._hierarchy.variables.train(False)
        return self._hierarchy.variables.call(hook, self._means(), *arguments)

    def _record(self, round: Round, measured: list[dict[str, float | None]]) -> None:
        if measured:
            names = dict.fromkeys(name for each in measured for name in each)  # a real site may withhold some
            means = {
                name: float(np.array([each[name] for each in measured if name in each], float).mean()) for name in names
            }
            round.record(**self._at_the_mean(self._hierarchy.problem.figures, means))
        tops = self.observed[_POINTS][:, : self._hierarchy.top]
        if self._optimum is not None:
            round.record(relative_error=(tops.mean(dim=0) - self._optimum).norm() / (self._optimum.norm() or 1))
        round.record(consensus_error=consensus_error([tops]), gradient_evaluations=self.evaluations)
        progress.extend(self.traces, round, self.evaluations)
