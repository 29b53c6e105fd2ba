"""What FedIT and its baselines share: the options, the messages, and what becomes of the p-values."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from fedsim import (
    Cell,
    ClientData,
    Exhibit,
    InputError,
    Part,
    Parts,
    Round,
    SettingError,
    Step,
    SteppedStrategy,
    Steps,
    Updates,
)
from fedsim.clients.independence.client import KEY, PLACE, PLAN, ROWS, SHARES, STANDING, TRENDS, blank_reply, by_test
from fedsim.clients.independence.moments import Basis
from fedsim.clients.independence.sample import FEWEST_ROWS, Floats, Standing, site_key
from fedsim.strategies.fedit import pooling, reporting
from fedsim.strategies.fedit.effect import effects
from fedsim.strategies.fedit.findings import Findings
from fedsim.strategies.fedit.question import ask
from fedsim.toolkit.options import Names

logger = logging.getLogger("fedsim")

PAIRS = "pairs.csv"
MOST_SHUFFLES = 20_000_000
"""The limit over all pairs together, since a site's reply has a number for each shuffle."""
_NAMED_AT_MOST = 5
_REMEDIES = {
    Standing.WITHHELD: "Test columns with fewer missing and rare values, or give the sites more rows.",
    Standing.TOO_SMALL_TO_SPLIT: "Use variant S, which does not split the rows, or change strategy.selection.",
    Standing.CONSTANT_ONCE_SPLIT: "Use variant S, which does not split the rows.",
    Standing.THIN_STRATA: "A stratum is one exact value of the given columns, so give fewer, or group their values.",
}


class IndependenceTest(SteppedStrategy):
    """A test whose sites each send one array, which the server only adds up."""

    client = "independence"
    has_global_model = False
    outputs = (PAIRS,)
    not_checkpointed = ("_*", "question", "indices", "plan")
    title: str
    """What the report calls it."""
    assumptions = reporting.ASSUMPTIONS
    has_effects = False

    def __init__(
        self,
        x: Annotated[
            Names | None, Field(description="A column, or several. With no `x` and `y`, all pairs are tested.")
        ] = None,
        y: Annotated[Names | None, Field(description="The column or columns to test against `x`.")] = None,
        given: Annotated[
            Names | None, Field(description="Columns to condition on. Their values define the strata.")
        ] = None,
        columns: Annotated[
            Names | None, Field(description="With no `x` and `y`, the columns to screen. Default: all.")
        ] = None,
        alpha: Annotated[
            float, Field(ge=1e-9, lt=1, description="The significance level, or a screening's false discovery rate.")
        ] = 0.05,
    ) -> None:
        if bool(x) != bool(y):
            raise SettingError(
                "strategy.x" if y else "strategy.y", "missing. Name both x and y, or neither to screen all pairs."
            )
        self.x, self.y, self.given, self.columns, self.alpha = x or [], y or [], given or [], columns or [], alpha

    @abstractmethod
    def request(self, round: Round) -> dict[str, Any]:
        """The `summary` that the sites make, its `options` and its `width`, and any other change to the plan."""

    @abstractmethod
    def decide(self, sums: dict[str, Floats], sites: int) -> tuple[Floats, float]:
        """From one test's sums over the sites: the statistic followed by those of any shuffles, and the p-value."""

    def defaults(self) -> dict[str, Any]:
        named = self.x + self.y or self.columns
        return {
            "rounds": 1,
            "data.task": "none",
            "data.test": 0,
            "data.keep": named + self.given if named else [],
            "model": "none",
            "runtime.precision": "float64",
            "runtime.chunk": 1,  # a screening's replies are large
        }

    def setup(self, round: Round) -> None:
        if round.model is None:
            raise ValueError("it needs the table's column names, which only a fedsim scenario gives")
        if round.model.names:
            raise SettingError("model", "a test of independence trains no model. Remove it, or make it none.")
        question = self.question = ask(round.model.preparation, self.x, self.y, self.given, self.columns)
        self.indices = {client: index for index, client in enumerate(round.clients)}
        self.plan: dict[str, Any] = {"tests": question.tests, "given": question.given, "sites": len(self.indices)}
        self.plan |= {"categories": list(map(len, question.categories)), "trends": [0] * len(question.tests)}
        self.plan |= {"selection": 0, "fewest": FEWEST_ROWS}
        self.plan |= self.request(round)
        self.weights = np.ones((len(question.tests), len(self.indices)))
        self.found: dict[str, Any] = {}
        self._findings: Findings | None = None
        if question.passed_over:
            logger.warning("%s", reporting.passed_over(question))

    @property
    def findings(self) -> Findings | None:
        if self.found and self._findings is None:
            self._findings = Findings(self.question, self.alpha, self.plan["fewest"], self.weights, **self.found)
        return self._findings

    def steps(self, round: Round) -> Steps:
        def instruct(client: str) -> Parts:
            index, key = self.indices[client], site_key(round.seed, client)
            return {PLAN: self.plan, KEY: key, PLACE: index, SHARES: torch.tensor(self.weights[:, index])}

        sums = {name: Part(like, "sum", weighted=False) for name, like in blank_reply(self.plan, False).items()}
        self._decide_all((yield Step(instruct, sums)))
        assert self.findings
        _announce(self.findings, round)
        round.stop()
        return None

    def _decide_all(self, updates: Updates) -> None:
        totals = {name: updates.part(name).sum() for name in blank_reply(self.plan, False)}
        counts, standing = (totals[name].round().long().numpy() for name in (ROWS, STANDING))
        if self.pools_rows:  # one client has answered for all
            standing = standing.max(axis=1, keepdims=True).repeat(len(self.indices), axis=1)
        sites = np.count_nonzero((standing == Standing.USED) & (self.weights > 0), axis=1)
        tested = {test: sums for test, sums in enumerate(by_test(totals, self.plan)) if sites[test]}
        decided = {test: self.decide(sums, int(sites[test])) for test, sums in tested.items()}
        width = max((len(values) for values, _ in decided.values()), default=1)
        statistics, p_values = np.full((len(sites), width), np.nan), np.full(len(sites), np.nan)
        for test, (values, p_value) in decided.items():
            statistics[test], p_values[test] = values, p_value
        rows, missing = counts.T
        self.found = {"sites": list(self.indices), "statistics": statistics, "p_values": p_values}
        self.found |= {"rows": rows, "missing": missing, "standing": standing}
        if self.has_effects:
            self.found["effects"] = {test: effects(sums[TRENDS]) for test, sums in tested.items() if TRENDS in sums}

    def report(self, round: Round) -> Sequence[Exhibit]:
        return list(reporting.exhibits(self.findings, self.title, self.assumptions)) if self.findings else ()

    def report_pooled(self, round: Round, clients: Iterable[ClientData]) -> Sequence[Exhibit]:
        if self.findings is None or self.pools_rows:
            return ()
        return pooling.exhibits(self.findings, self.title, self.plan, [data.train.x.numpy() for data in clients])

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        if self.findings is None:
            return {}
        index, found = self.indices[client], self.findings
        if self.question.is_screening:
            return {"pairs": int(found.is_used[:, index].sum()), "left_out": found.why_left_out(client)}
        weight = float(found.weights[0, index] * found.is_used[0, index])
        return {"weight": weight, "left_out": found.why_left_out(client)}

    def export(self, round: Round, folder: Path) -> None:
        if self.findings:
            reporting.pairs_table(self.findings).write_csv(folder / PAIRS)


class PermutationTest(IndependenceTest):
    """A test of independence whose sites shuffle their rows to get the null distribution."""

    earlier_defaults: ClassVar[Mapping[str, Any]] = {"permutations": 199}

    def __init__(
        self,
        permutations: Annotated[
            int, Field(ge=1, description="Shuffles of each site's rows. A screening raises it to pairs / alpha.")
        ] = 999,
        basis: Annotated[
            Basis, Field(description="The features of the ranks. `cosine` detects fast oscillations.")
        ] = "sine",
        **question: Any,
    ) -> None:
        super().__init__(**question)
        self.permutations, self.basis = permutations, basis

    def shuffling(self) -> dict[str, Any]:
        """The options for the sites, with enough permutations for a single dependent pair to be found."""
        pairs, permutations = len(self.question.tests), self.permutations
        if self.question.is_screening:
            permutations = max(permutations, math.ceil(pairs / self.alpha))
        elif 1 / (permutations + 1) > self.alpha:
            raise SettingError(
                "strategy.permutations",
                f"with {permutations:,}, the smallest p-value is 1/{permutations + 1:,}, so nothing could be found at "
                f"alpha {self.alpha:g}. Raise it to {math.ceil(1 / self.alpha) - 1:,} or more.",
            )
        if pairs * permutations > MOST_SHUFFLES:
            raise SettingError(
                "strategy.permutations",
                f"{permutations:,} for each pair make {pairs * permutations:,} shuffles, over the limit of "
                f"{MOST_SHUFFLES:,}. Lower it, raise strategy.alpha, or list fewer in strategy.columns.",
            )
        if permutations > self.permutations:
            logger.info("Screening %s pairs takes %s permutations of each.", f"{pairs:,}", f"{permutations:,}")
        return {"permutations": permutations, "basis": self.basis}


def _announce(found: Findings, round: Round) -> None:
    """Record the metrics and name the sites that are left out. Fail if no site remains."""
    reasons = [
        f"Site {site} is left out: {found.why_left_out(site)}." for site in list(found.left_out)[:_NAMED_AT_MOST]
    ]
    if (more := len(found.left_out) - _NAMED_AT_MOST) > 0:
        reasons.append(f"So are {more:,} more.")
    if not found.is_used.any():
        remedies = [remedy for standing, remedy in _REMEDIES.items() if (found.standing == standing).any()]
        subject = "any pair" if found.question.is_screening else found.question.pair(0)
        remedy = remedies[0] if remedies else "Test other columns, or give the sites more rows."
        raise InputError(f"no site remains to test {subject}. {' '.join(reasons)} {remedy}")
    for line in reasons:
        logger.warning("%s", line)
    round.record(p_value=np.nanmin(found.q_values))
    if found.question.is_screening:
        round.record(pairs=found.is_used.any(axis=1).sum(), dependent_pairs=found.is_dependent.sum())
    else:
        round.record(statistic=found.statistics[0, 0], rows=found.rows[0], missing_rows=found.missing[0])
        if effect := found.effect(0):
            round.record(effect=effect.estimate, effect_low=effect.low, effect_high=effect.high)
    round.record(sites=found.is_used.any(axis=0).sum())
