"""A client that grows the trees of its instances, and sends only their counts."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedsim import AsWritten, Cell, Client, ClientData, Exhibit, InputError, Parts, Reply, Round, Rows
from fedsim.clients.optimization.branch_and_cut import showing
from fedsim.clients.optimization.branch_and_cut.appraisal import appraise
from fedsim.clients.optimization.branch_and_cut.formulas import known_size
from fedsim.clients.optimization.branch_and_cut.instances import Instance, instances_of
from fedsim.clients.optimization.branch_and_cut.mps import family_mps
from fedsim.clients.optimization.branch_and_cut.node import Node
from fedsim.clients.optimization.branch_and_cut.problem import Problem
from fedsim.clients.optimization.branch_and_cut.relaxation import Relaxation
from fedsim.clients.optimization.branch_and_cut.scores import BranchingScore, Ties
from fedsim.clients.optimization.branch_and_cut.simplex import Unsolvable
from fedsim.clients.optimization.branch_and_cut.tree import NODE_LIMIT, add_cuts, choose
from fedsim.toolkit.data import csv_text
from fedsim.toolkit.options import Entry, Nested, blaming

logger = logging.getLogger("fedsim")

TREES, RESULTS, SOLUTIONS = "trees", "results", "solutions"
_STAYS = "stays"
_HOME = "fedsim.clients.optimization.branch_and_cut"
BRANCHING = {
    "strong": Entry(f"{_HOME}.scores:strong", "Exact strong branching"),
    "most-fractional": Entry(f"{_HOME}.scores:most_fractional", "The variable nearest to one half"),
    "random": Entry(f"{_HOME}.scores:random", "Any fractional variable"),
    "nudged": Entry(f"{_HOME}.scores:nudged", "Strong branching with a tiny error"),
    "capped": Entry(f"{_HOME}.scores:capped", "Strong branching with a ceiling"),
    "deviating": Entry(f"{_HOME}.scores:deviating", "Leaves strong branching in the first blocks"),
    "linear": Entry(f"{_HOME}.linear:linear", "A weighted sum of six features"),
}
CUTS = {
    "efficacy": Entry(f"{_HOME}.scores:efficacy", "The distance cut off"),
    "lp-improvement": Entry(f"{_HOME}.scores:lp_improvement", "The drop in the LP's value"),
    "least-efficacy": Entry(f"{_HOME}.scores:least_efficacy", "The reverse of efficacy"),
}


def _choices(entries: Mapping[str, Entry]) -> Any:
    return Field(description=f"{', '.join(f'`{name}`' for name in entries)} or `./file.py:score`.")


@dataclass(frozen=True, kw_only=True)
class TreeCounter(Client):
    """Counts trees for a branching score that a subclass chooses. Results stay in the state, so none is recomputed."""

    stands_alone = True
    cuts: Annotated[Any, Nested("cut score", "efficacy", CUTS, takes=2), _choices(CUTS)]
    budget: Annotated[
        int | None, Field(ge=0, description="Cuts added at the root. Default: a family's blocks, and 10 for a file.")
    ] = None
    cut_rows: Annotated[
        str | None, Field(description="A pattern for the names of a file's rows that are cuts. Default: Gomory cuts.")
    ] = None
    ties: Annotated[Ties, Field(description="The index that wins among equal branching scores.")] = "lowest"
    floor: Annotated[
        float | None, Field(gt=0, description="The smallest LP drop that strong branching counts. Default: 1e-6.")
    ] = None
    node_limit: Annotated[
        int, Field(ge=1, le=10**7, description="The most nodes in a tree. A larger tree is stopped and marked.")
    ] = NODE_LIMIT

    as_written = AsWritten(files=(".mps",))
    outputs = (TREES,)

    def check(self, rows: Rows) -> None:
        instances = instances_of(rows.cells)
        for instance in (each for each in instances if each.path):
            try:
                Node(Relaxation(instance.load(0, self.cut_rows), instance.solver))
            except Unsolvable as error:
                raise InputError(f"{instance.path}: {error}.") from None
        for instance in dict.fromkeys([instances[0], instances[-1]]):  # enough to find a score that cannot run
            problem = self.load(instance)
            with blaming("client.cuts", f"scoring the cuts of {instance.name}"):
                problem, _ = add_cuts(problem, self.cuts.function(), instance.solver)
            self.try_out(Node(Relaxation(problem, instance.solver)), instance)

    def try_out(self, root: Node, instance: Instance) -> None:
        """Raise InputError if the branching score fails here."""

    def load(self, instance: Instance) -> Problem:
        return instance.load(self.budget, self.cut_rows, self.floor)

    def search(self, instance: Instance, data: ClientData) -> dict[str, Any]:
        """The options of `solve`. The seed is the same at every client, so totals do not depend on who holds what."""
        return {"node_limit": self.node_limit, "seed": data.seed, "solver": instance.solver}

    def grow(self, branching: BranchingScore, described: Mapping[str, Any], state: Parts, data: ClientData) -> None:
        """Solve the client's instances and store the results. `described` is the score's block in the scenario."""
        state[RESULTS], state[SOLUTIONS], cuts = [], [], self.cuts.function()
        if not data.floor.admits(1, "each instance's own result"):
            state[_STAYS] = True  # `report` has no floor to ask
        for instance in _judged(data):
            problem = self.load(instance)
            found = appraise(problem, branching, cuts, ties=self.ties, **self.search(instance, data))
            tree, is_standard = found.tree, self.budget is None and self.floor is None
            formula = known_size(instance.family, instance.blocks, described, self.cuts.code.name, self.ties)
            result: dict[str, Cell] = {"instance": instance.name}
            result |= {"family": instance.family or None, "blocks": instance.blocks or None}
            result |= {"nodes": tree.nodes, "expert_nodes": found.expert.nodes}
            result |= {"formula": formula if is_standard and found.is_complete else None}
            result |= {"agreement": found.agreement, "agreed": found.agreed, "deviations": found.deviations}
            result |= {"root_bound": tree.root_bound, "optimum": tree.optimum, "cuts": " ".join(tree.cuts)}
            status = showing.STOPPED if not found.is_complete else "infeasible" if tree.x is None else "optimal"
            state[RESULTS].append(result | {"status": status})
            if not found.is_complete:
                message = "%s: a tree stopped at %d nodes, so its size is a lower bound. Raise client.node_limit."
                logger.warning(message, instance.name, self.node_limit)
            if tree.x is not None:
                values = zip(problem.names, tree.x.tolist(), strict=True)
                state[SOLUTIONS] += [(instance.name, name, value) for name, value in values if value]

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        results = state.get(RESULTS, [])
        counts = {
            name: sum(each[name] for each in results) for name in ("nodes", "expert_nodes", "agreed", "deviations")
        }
        counts["instances"] = len(results)
        counts["stopped"] = sum(each["status"] == showing.STOPPED for each in results)
        counts["with_formula"] = sum(each["formula"] is not None for each in results)
        counts["on_formula"] = sum(each["formula"] == each["nodes"] for each in results)
        return counts if results and data.floor.admits(len(results), "the sizes of its trees") else {}

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        counted = [each for each in figures.values() if each]
        if not counted:
            return {}
        totals = {name: sum(each[name] for each in counted) for name in counted[0]}
        branchings = (totals["expert_nodes"] - totals["instances"]) / 2
        sizes, agreed = {name: totals.pop(name) for name in ("nodes", "expert_nodes")}, totals.pop("agreed")
        return sizes | {"agreement": agreed / branchings if branchings else math.nan} | totals

    def report(self, state: Parts) -> Any:
        if _STAYS in state:
            return None
        return [{name: each[name] for name in each if name != "cuts"} for each in state.get(RESULTS, [])]

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        results = sorted((each for own in round.reports.values() for each in own), key=lambda each: each["instance"])
        return list(showing.findings(results, self.node_limit)) if results else []

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        if not (results := state.get(RESULTS)):
            return
        own = data.own_folder(folder / TREES)
        showing.table_of(results, list(results[0])).write_csv(own / "instances.csv")
        (own / "solutions.csv").write_bytes(csv_text(("instance", "variable", "value"), state[SOLUTIONS]).encode())
        for instance, result in zip(_judged(data), results, strict=True):
            if instance.family and result["nodes"] > result["expert_nodes"]:
                problem = self.load(instance)
                if pool := problem.pool:
                    problem = problem.with_cuts(pool.take([pool.names.index(name) for name in result["cuts"].split()]))
                (own / f"{instance.name}.mps").write_text(family_mps(problem), "ascii")


@dataclass(frozen=True, kw_only=True)
class BranchAndCut(TreeCounter):
    """The trees of a given branching score and cut score, beside those of efficacy and strong branching."""

    branching: Annotated[Any, Nested("branching score", "strong", BRANCHING, takes=1), _choices(BRANCHING)]

    default_model = "none"

    def defaults(self) -> dict[str, Any]:
        return {"data.test": 0, "rounds": 1}

    def try_out(self, root: Node, instance: Instance) -> None:
        with blaming("client.branching", f"scoring the root of {instance.name}"):
            if len(root.candidates):
                choose(root, self.branching.function())

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if RESULTS not in state:
            self.grow(self.branching.function(), self.branching.resolved.model_dump(), state, data)
        return Reply({}, len(data.train))


def _judged(data: ClientData) -> list[Instance]:
    return sorted(instances_of(data.judged.cells), key=lambda instance: instance.row)
