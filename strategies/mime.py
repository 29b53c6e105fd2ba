"""Mime and MimeLite: Karimireddy et al. 2021 (arXiv:2008.03606), as the authors have them in FedJAX."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from fedsim import WEIGHTS, Answer, Part, Parts, Round, Strategy, Updates, Weights
from fedsim.clients.mime import CONTROL, GRADIENT, LITE, ROWS, RULE, base_step, gradient_sum
from fedsim.toolkit.options import Decay

_ADAM = {"name": "adam", "lr": 1.0, "beta_2": 0.99, "tau": 1e-3}


class Mime(Strategy):
    """Mime (Karimireddy et al. 2021): local steps use the server optimiser's moments, which are fixed for a round.

    A step is y <- y - lr U(g(y) - g(x) + c, s), and the global model x takes the clients' mean. c is the gradient at x
    over all the cohort's rows, which the server asks for first. After the round, the moments s take one step with c.
    MimeLite steps along U(g(y), s), and gets c with the updates.

    With momentum, U(g, m) = (1 - beta) (g + beta m) and m <- c + beta m. The first factor is ours, so that `train.lr`
    keeps its scale. Adam is that of `fedadam`, with no bias correction.
    """

    client = "mime"
    reads = "sum"
    takes_newcomers = True
    queries: Mapping[str, Answer] = {GRADIENT: gradient_sum}
    not_checkpointed = ("_*",)

    def __init__(
        self,
        optimizer: Annotated[
            Literal["momentum", "adam"], Field(description="The base optimiser. For adam, train.lr is 0.01 by default.")
        ] = "momentum",
        momentum: Annotated[Decay, Field(description="The decay of the mean gradient.")] = 0.9,
        lite: Annotated[
            bool, Field(description="Use MimeLite: no gradient correction, and one request a round.")
        ] = False,
    ) -> None:
        self.lite = lite
        rule = _ADAM if optimizer == "adam" else {"name": "momentum", "lr": 1 - momentum}
        self._rule = rule | {"momentum": momentum}
        self._control: Weights = {}
        self.moments: Parts = {}

    def defaults(self) -> dict[str, Any]:
        return {"train.lr": 0.01} if self._rule["name"] == "adam" else {}

    def select(self, round: Round) -> Sequence[str]:
        cohort, self._control = super().select(round), {}
        if not self.lite:
            expects = {GRADIENT: self._gradient_part(round), ROWS: Part(torch.tensor(0), "sum")}
            answers = round.ask(GRADIENT, {client: {WEIGHTS: round.weights} for client in cohort}, expects)
            if answers.clients:  # real sites with too few rows do not answer
                rows = float(answers.part(ROWS).sum())
                self._control = {name: total / rows for name, total in answers.part(GRADIENT).sum().items()}
        return cohort

    def instruct(self, round: Round, client: str) -> Parts:
        sent = {WEIGHTS: round.weights, RULE: self._rule, LITE: self.lite} | self.moments
        return sent | ({CONTROL: self._control} if self._control else {})

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return {WEIGHTS: round.weights}

    def expects(self, round: Round) -> dict[str, Part]:
        return super().expects(round) | ({GRADIENT: self._gradient_part(round)} if self.lite else {})

    def workload(self, round: Round, client: str) -> float:
        return 2.0 if self.lite else 3 - 1 / 3  # the clock has already counted a third for the query

    def aggregate(self, updates: Updates) -> Weights:
        if gradient := updates.part(GRADIENT).mean() if self.lite else self._control:
            _, self.moments = base_step(gradient, {RULE: self._rule} | self.moments)
        return updates.mean()

    def _gradient_part(self, round: Round) -> Part:
        return Part({name: tensor for name, tensor in round.weights.items() if name not in round.buffers}, "sum")
