"""One node's round. The formulas are this project's own; docs/klevel.md gives them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsim import Client, ClientData, Parts, Reply, SettingError, TrainSettings, Weights
from fedsim.clients.inbox import START, Inbox
from fedsim.clients.klevel import divergence
from fedsim.clients.klevel.hierarchy import Draw, Hierarchy
from fedsim.clients.klevel.problem import Problem
from fedsim.clients.klevel.recipe import Recipe
from fedsim.toolkit.randomness import forward_pass
from fedsim.toolkit.training import Estimator, as_metric

logger = logging.getLogger("fedsim")

VECTORS = "vectors"
POINT, ESTIMATE, STEPPED, TRACKER = range(4)
"""A node's state is one matrix, because rounds are many and small. Its rows are s, m, s - lr * p, and p."""
MESSAGE = "message"
"""The shared entries of s - lr * p and, where the variant tracks, of p."""
STATUS = "status"
"""The part of a reply that is for the run's metrics, and goes to no neighbour."""
MEASURE, CENTRE = "measure", "centre"
"""Parts of an instruction. The centre is the one point of the `centralized` variant."""
SUMMARY = "summary"
"""The query after the last round, and the one part of its answer. Its instruction has the nodes' mean as the centre."""
_SURVEY = "survey"
"""In a node's state: the round of its last survey, and what that found."""
_SURVEY_EVERY = 20


@dataclass(frozen=True)
class _Node:
    instruction: Parts
    state: Parts
    data: ClientData


@dataclass(frozen=True)
class _Step:
    """The new s, m and p, with a row for each node, and how they came about."""

    points: Tensor
    m: Tensor
    p: Tensor
    losses: Tensor
    draws: list[Draw]
    evaluations: int


class KLevelClient(Client):
    """s' = sum_j W_ij (s_j - lr p_j),   m' = D(s') + (1 - a) (m - D(s)),   p' = sum_j W_ij p_j + m' - m"""

    default_model = "linear"
    update_parts = (MESSAGE,)

    def setup(self) -> None:
        if self.model.pretrained or isinstance(self.model.module, Estimator):
            raise SettingError("model", "klevel takes second derivatives of a plain torch module. Use linear or mlp.")
        usual = TrainSettings()
        for key in ("optimizer", "epochs", "steps", "momentum", "weight_decay", "clip_norm", "micro_batch"):
            if getattr(self.train, key) != getattr(usual, key):
                raise SettingError(f"train.{key}", "a round of klevel is one plain step at every level. Remove it.")

    def follow(self, hierarchy: Hierarchy, recipe: Recipe) -> None:
        self._hierarchy, self._recipe = hierarchy, recipe
        self._shared = recipe.shared(hierarchy)
        self._sent = slice(STEPPED, STEPPED + 1 + recipe.tracks), slice(self._shared)
        self._rates = recipe.rates(hierarchy, self.train.lr)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        with forward_pass():  # a level's function is a loss, whose draws follow the seed at a real site too
            return self._advance([_Node(instruction, state, data)], at_once=False)[0]

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        nodes = [_Node(*each) for each in zip(instructions, states, data, strict=True)]
        groups = [[node for node in nodes if (VECTORS in node.state) == has_begun] for has_begun in (False, True)]
        replies = {
            node.data.client: reply
            for group in filter(None, groups)
            for node, reply in zip(group, self._advance(group, at_once=True), strict=True)
        }
        return [replies[node.data.client] for node in nodes]

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        """This node's own copy of the level that is the scenario's model."""
        hierarchy, index = self._hierarchy, self._hierarchy.model_level
        if index is None:
            return {}
        point = self._mixed([(instruction, state)])[0, STEPPED] if VECTORS in state else self._start(instruction)
        return self.model.initial_weights() | hierarchy.variables.tensors(index, hierarchy.values(point)[index])

    def evaluate(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        return {} if self._hierarchy.model_level is None else super().evaluate(instruction, state, data)

    def _advance(self, nodes: Sequence[_Node], at_once: bool) -> list[Reply]:
        """Run one round for several nodes. Either all of them have a state already, or none has."""
        recipe, round, has_begun = self._recipe, nodes[0].data.round, VECTORS in nodes[0].state
        if not has_begun and (refusals := [reason for node in nodes if (reason := self._refusal(node.data))]):
            return [self._stop(refusals[0])] * len(nodes)
        if type(self._hierarchy.problem).survey is not Problem.survey:  # an empty one would slow the small rounds
            for node in nodes:
                self._survey_if_due(node)
        step = (self._step if has_begun else self._first_step)(nodes, at_once)
        stepped = step.points - self._rates * (self.train.schedule.factor(round) * recipe.slowing(round)) * step.p
        vectors = torch.stack([step.points, step.m, stepped, step.p], dim=1)
        has_diverged = divergence.has_diverged(stepped, self._hierarchy.start)
        replies = []
        for row, (node, own, loss) in enumerate(zip(nodes, vectors, step.losses[: len(nodes)].tolist(), strict=True)):
            if has_diverged[row] or not math.isfinite(loss):
                replies.append(self._stop(self._diagnosis(node, step.draws[row], stepped[row]), has_diverged=True))
                continue
            node.state[VECTORS] = own
            status: Parts = {"evaluations": step.evaluations}
            if node.instruction.get(MEASURE) and (measured := self._measure(own[POINT], node)):
                status["measured"] = measured
            is_told = node.data.floor.min_count == 1  # a batch is drawn with replacement, so it may be one row
            replies.append(Reply({MESSAGE: own[self._sent], STATUS: status}, 1, loss if is_told else None))
        return replies

    def _survey_if_due(self, node: _Node) -> None:
        hierarchy, state, round = self._hierarchy, node.state, node.data.round
        if _SURVEY not in state or round >= state[_SURVEY]["round"] + _SURVEY_EVERY:
            point = state[VECTORS][POINT] if VECTORS in state else self._start(node.instruction)
            found = hierarchy.inspect(hierarchy.problem.survey, point, node.data)
            state[_SURVEY] = {"round": round, "found": {name: float(value) for name, value in found.items()}}

    def summarize(self, point: Tensor, data: ClientData) -> Any:
        return self._hierarchy.inspect(self._hierarchy.problem.summarize, point, data)

    def _first_step(self, nodes: Sequence[_Node], at_once: bool) -> _Step:
        points, count = torch.stack([self._start(node.instruction) for node in nodes]), self._recipe.first_batches
        m = torch.zeros_like(points)
        for number in range(count):
            draws = self._draws(nodes, f"first batches {number}")
            points, found, losses = self._directions(points, draws, at_once)
            m += found / count
        return _Step(points, m, m, losses, draws, count)

    def _start(self, instruction: Parts) -> Tensor:
        start: Tensor = instruction.get(START, self._hierarchy.start)
        return torch.cat([instruction[CENTRE], start[self._shared :]]) if CENTRE in instruction else start

    def _step(self, nodes: Sequence[_Node], at_once: bool) -> _Step:
        recipe, count = self._recipe, len(nodes)
        old_points, old_m, points, p = self._mixed([(node.instruction, node.state) for node in nodes]).unbind(dim=1)
        draws, evaluations = self._draws(nodes, "batches"), 1 + recipe.reduces_variance
        both = torch.cat([points, old_points]) if recipe.reduces_variance else points
        both, found, losses = self._directions(both, draws * evaluations, at_once)
        old = found[count:] if recipe.reduces_variance else None
        m = recipe.estimate(nodes[0].data.round, old_m, found[:count], old)
        tracked = self._shared if recipe.tracks else 0
        p = torch.cat([(p + m - old_m)[:, :tracked], m[:, tracked:]], dim=1)
        return _Step(both[:count], m, p, losses, draws, evaluations)

    def _mixed(self, nodes: Sequence[tuple[Parts, Parts]]) -> Tensor:
        """The vectors of nodes, given by instruction and state, with what they sent mixed with their neighbours'."""
        vectors = torch.stack([state[VECTORS] for _, state in nodes])
        for (instruction, _), sent in zip(nodes, vectors[:, *self._sent], strict=True):
            if CENTRE in instruction:
                sent[0] = instruction[CENTRE]
            sent += Inbox(instruction).pull(MESSAGE, sent)
        return vectors

    def _directions(self, points: Tensor, draws: Sequence[Draw], at_once: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The points, their directions and f. Under `plugin` a point's y are those of this batch."""
        if self._recipe.variant != "plugin":
            return points, *self._hierarchy.directions(points, draws, at_once)
        slopes, losses, values = self._hierarchy.plug_in(points, draws, at_once)
        points, directions = (
            torch.nn.functional.pad(part, (0, points.shape[1] - part.shape[1])) for part in (values, slopes)
        )
        return points, directions, losses

    def _draws(self, nodes: Sequence[_Node], purpose: str) -> list[Draw]:
        size = self.train.batch_size
        return [self._draw(node, purpose, None if size == "full" else size) for node in nodes]

    def _draw(self, node: _Node, purpose: str, size: int | None) -> Draw:
        problem, data, rng = self._hierarchy.problem, node.data, node.data.rng(purpose)
        batches = [problem.sample(level, data, size, rng) for level in self._hierarchy.levels]
        if _SURVEY in node.state:
            found = node.state[_SURVEY]["found"]
            batches[0] = {name: torch.tensor(value, dtype=problem.dtype) for name, value in found.items()} | batches[0]
        return torch.tensor(problem.nodes.numbers[data.client]), [
            {name: part.to(problem.dtype) if part.is_floating_point() else part for name, part in batch.items()}
            for batch in batches
        ]

    def _measure(self, point: Tensor, node: _Node) -> dict[str, float | None]:
        """The node's metrics. They travel in a training reply, where a real site's disclosure floor hides no rows."""
        hierarchy, draw, data, floor = self._hierarchy, self._draw(node, "measure", None), node.data, node.data.floor
        if not floor.admits(len(data.train), "the method's own metrics"):
            return {}
        small = [split for split in ("test", "validation") if 0 < len(getattr(data, split)) < floor.min_count]
        values = hierarchy.values(point.detach().requires_grad_())
        hierarchy.variables.train(False)
        try:
            with torch.enable_grad():  # a level's function may itself take gradients
                if hierarchy.is_composition and self._shared == hierarchy.top:
                    objective, _ = hierarchy.composed(values[0], draw)
                else:
                    objective = hierarchy.loss(0, values, draw)
            with torch.no_grad():
                own = hierarchy.variables.call(
                    hierarchy.problem.measure, hierarchy.values(point), data.without_splits(small)
                )
        finally:
            hierarchy.variables.train(True)
        batches = draw[1] if hierarchy.is_composition else draw[1][:1]
        sizes = [len(batch["x"]) for batch in batches if "x" in batch]
        if all(floor.admits(size, "its objective") for size in sizes):
            own = {"objective": objective.detach()} | own
        return {name: as_metric(value) for name, value in own.items()}

    def _stop(self, reason: str, has_diverged: bool = False) -> Reply:
        """A reply that ends the run. After a mere failure, the other nodes would go on without this one."""
        return Reply(
            {MESSAGE: self._recipe.blank_message(self._hierarchy), STATUS: {"stop": reason, "diverged": has_diverged}},
            1,
        )

    def _refusal(self, data: ClientData) -> str | None:
        for level in self._hierarchy.levels:
            if level.rows == "validation" and not data.validation:
                return (
                    f"node {data.client} has no validation rows for the level {level.name!r}. Raise data.validation, "
                    "or give the level a share of the training rows, as rows=(0.8, 1)."
                )
        try:
            self._hierarchy.problem.check(data)
        except ValueError as error:
            if not data.floor.site:
                return f"node {data.client}: {error}"
            logger.warning("Site %s, round %d: %s", data.client, data.round, error)  # it may quote or count rows
            return f"the rows of node {data.client} do not fit the problem, and only the site's own output says why."
        return None

    def _diagnosis(self, node: _Node, draw: Draw, stepped: Tensor) -> str:
        """Explain a divergence. If the node's own batch is bad, raise, so that the node only misses the round."""
        hierarchy = self._hierarchy
        if not all(part.isfinite().all() for batch in draw[1] for part in batch.values()):
            raise ValueError("its batch holds an empty or infinite value")
        if VECTORS not in node.state:
            for index, level in enumerate(hierarchy.levels):
                values = hierarchy.values(hierarchy.start.clone().requires_grad_())
                loss = hierarchy.loss(index, values, draw)
                if not loss.isfinite():
                    return f"the loss of level {index + 1} ({level.name}) is {loss} at the start. Change one of them."
            if not stepped.isfinite().all():
                return "a loss has no finite derivatives at the start, as a root or a norm has none at zero. Smooth it."
        rates = {} if self._recipe.variant == "plugin" else self._recipe.lower_rates(hierarchy)
        last = node.state[VECTORS][POINT] if VECTORS in node.state else hierarchy.start
        return divergence.explain(hierarchy, last, draw, self.train.lr, rates)


def answer_summary(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    assert isinstance(client, KLevelClient)
    return {SUMMARY: client.summarize(instruction[CENTRE], data)}
