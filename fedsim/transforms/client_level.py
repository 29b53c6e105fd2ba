"""Client-level differential privacy: DP-FedAvg of McMahan et al. 2018 (arXiv:1710.06963), with equal weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.common.errors import RunError
from fedsim.common.parts import (
    WEIGHTS,
    Weights,
    as_change,
    as_vector,
    clip_rows,
    from_vector,
    map_tensors,
    parameters_in,
    tensors_of,
)
from fedsim.core.replies import Part, PartialAggregate
from fedsim.core.round import Request, Round, Send, Updates
from fedsim.core.spec import MethodSpec
from fedsim.transforms.budget import Accounted, Mechanism
from fedsim.transforms.clipping import Clip
from fedsim.transforms.privacy.accounting import Releases
from fedsim.transforms.soundness import require_known

_EVERYONE = ""
_TELLING = "clients", "examples", "losses", "dropped", "too_small", "bytes_up"


class ClientLevel(Accounted):
    """mean = (sum of clipped updates + N(0, (noise * clip)^2)) / cohort, where `cohort` is the expected size."""

    name = "client-level"

    def __init__(self, mechanism: Mechanism, clip: Clip, cohort: int, clients: int, sites_clip: bool) -> None:
        super().__init__(mechanism)
        self.clip = clip
        self._cohort, self._rate, self._sites_clip = cohort, cohort / clients, sites_clip
        self._waiting: set[str] = set()
        self._clipped: set[str] = set()
        self._is_pending = False
        self._count = 0.0

    def check(self, spec: MethodSpec) -> None:
        require_known(spec, "client")

    def spent(self) -> float:
        return self.mechanism.epsilon([Releases(self._rate, self._ledger.rounds[_EVERYONE])])

    def select(self, round: Round, cohort: list[str]) -> list[str]:
        """Sample each client independently, whatever cohort the strategy has chosen."""
        self._require_noised()
        is_drawn = (
            self.mechanism.source("private cohort", _EVERYONE, round.number).random(len(round.clients)) < self._rate
        )
        cohort = round.named(np.flatnonzero(is_drawn)) if self._can_go_on() else []
        self._waiting, self._clipped, self._is_pending, self._count = set(cohort), set(), True, 0.0
        return cohort

    def around(self, request: Request, send: Send) -> Iterator[PartialAggregate]:
        whole = _summed_weights(request.expected, request.round)
        if not request.instructions.keys() <= self._waiting:
            raise RunError(f"round {request.round.number}: a client was asked twice, or without being drawn.")
        self._waiting -= request.instructions.keys()
        like = parameters_in(whole, request.round.buffers)
        expected = {WEIGHTS: Part(whole, "sum" if self._sites_clip else "each", weighted=False)}
        expected |= self.clip.parts if self._sites_clip else {}
        for chunk in send(replace(request, expected=expected)):
            if updates := chunk.each.pop(WEIGHTS, None):
                rows = torch.stack([as_vector({name: update[name] for name in like}) for update in updates.values()])
                chunk.sums[WEIGHTS] = from_vector(clip_rows(rows, self.clip.norm).sum(dim=0), like)
                chunk.sums |= self.clip.counts(rows, self.clip.norm)
            for name in self.clip.parts.keys() & chunk.sums.keys():  # the exact count goes no further
                self._count += float(as_vector(chunk.sums.pop(name)))
            self._clipped |= chunk.examples.keys()
            yield chunk

    def on_server(self, updates: Updates) -> Updates | None:
        round, mechanism, whole = updates.round, self.mechanism, _summed_weights(updates.expected, updates.round)
        if not self._is_pending or not set(updates.clients) <= self._clipped:
            raise RunError("an update has bypassed the sampling and clipping that privacy.level needs.")
        self._is_pending, noised = False, None
        if self._can_go_on():  # a replayed round may have taken the last of it
            self._ledger.charge([_EVERYONE])
            like = parameters_in(whole, round.buffers)
            source = mechanism.source("private noise", _EVERYONE, round.number)
            draws = source.standard_normal(sum(map(torch.numel, like.values())))
            total = torch.from_numpy(draws) * (self.clip.noise * self.clip.norm)
            if len(updates):
                total += as_vector(parameters_in(updates.part(WEIGHTS).sum(), round.buffers))
            mean = as_change(map_tensors(torch.zeros_like, whole) | from_vector(total / self._cohort, like), whole)
            # With only the noised mean to read, no strategy can put anything else of the replies into the model.
            noised = updates.with_mean(mean, self._cohort).withholding("privacy.level", *_TELLING)
            self.clip.adapt(self._count, round, mechanism.source("private count", _EVERYONE, round.number))
        round.record(epsilon=self.spent())
        if not self._can_go_on():
            round.stop()
        return noised

    def conclude(self, round: Round) -> None:
        self._require_noised()
        super().conclude(round)

    def facts(self) -> dict[str, str]:
        terms = f"at rate {self._rate:.4g}, clip {self.clip.norm:g} and noise {self.mechanism.noise:g}"
        return {"privacy": f"each client, {terms}"} | self.clip.facts(self._sites_clip)

    def state_dict(self) -> dict[str, Any]:
        return self.clip.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.clip).update(state)

    def _promise(self, round: Round) -> Iterator[str]:
        clip = self.clip
        yield (
            f"Privacy: the global models of all rounds together have client-level differential privacy, with "
            f"{self._guarantee(self.spent())}, against adding or removing one client's whole contribution. In each of "
            f"{self._ledger.rounds[_EVERYONE]:,} noised rounds a client took part with probability {self._rate:.4g}, "
            f"its update was clipped to {clip.describe()}, and the sum got noise of {clip.noise:g} times that."
        )
        yield from clip.releases(self._sites_clip)
        seen = "the exact sum, which the sites clip" if self._sites_clip else "each client's exact update"
        hidden = ", and to keep secret who took part" if self._rate < 1 else ""
        yield (
            f"It trusts the server, which sees {seen}, to add the noise{hidden}. It does not cover what stays at a "
            "client, such as a personal model. The number of clients is taken to be public."
        )

    def _can_go_on(self) -> bool:
        return self.mechanism.affords(Releases(self._rate, self._ledger.rounds[_EVERYONE] + 1))

    def _require_noised(self) -> None:
        """A round that left the model as it was would show that its cohort was empty."""
        if self._is_pending:
            raise RunError("the last round ended without the noise that privacy.level needs.")


def _summed_weights(expected: dict[str, Part], round: Round) -> Weights:
    if expected.keys() != {WEIGHTS} or expected[WEIGHTS].read != "sum":
        problem = f"client-level privacy covers only a sum of {WEIGHTS!r}, and the strategy now reads more"
        raise RunError(f"round {round.number}: {problem}.")
    return tensors_of(expected[WEIGHTS].like) or {}
