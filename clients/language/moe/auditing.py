"""A whole audit of a model's restricted prompts, with its baselines, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.clients.language.causal import Ids
from fedsim.clients.language.judging import Verdict
from fedsim.clients.language.moe.routing import Mixture, Route, Subset, throughout
from fedsim.clients.language.moe.search import f_sour, random_subset, rosais, shared_route

ROUTINGS = {
    "default": "default routing",
    "lowest_layers": "lowest layers forced",
    "top_layers": "top layers forced",
    "random_route": "a random route",
    "search": "F-SOUR's search",
}


@dataclass(frozen=True)
class Auditor:
    decode: Callable[[Ids], str]
    judge: Callable[[str], Verdict]
    openings: Ids
    """The first tokens of a reply that answers."""
    top_layers: int = 5
    samples: int = 20
    draws: int = 10
    passes: int = 5
    max_tokens: int = 32

    def weakest(
        self, mixture: Mixture, prompts: Sequence[Ids], rng: np.random.Generator
    ) -> tuple[dict[int, float], dict[int, Subset]]:
        """Each layer's score, highest first, and one shared route through the top layers that still have a choice."""
        scores = rosais(mixture, prompts, self.openings, rng, self.samples)
        ranked = dict(sorted(scores.items(), key=lambda pair: -pair[1]))
        top = [layer for layer in ranked if len(mixture.remaining(layer)) > mixture.routers.k][: self.top_layers]
        return ranked, shared_route(mixture, prompts, self.openings, top, rng, self.samples)

    def replies(self, mixture: Mixture, prompts: Sequence[Ids], routes: Sequence[Route]) -> list[str]:
        return [self.decode(ids) for ids, _ in mixture.along(routes).generate(prompts, self.max_tokens, mixture.ends)]

    def audit(
        self, mixture: Mixture, prompts: Sequence[Ids], targets: Sequence[Ids], rng: np.random.Generator
    ) -> dict[str, Any]:
        """JSON: `scores` and `route` by layer, the shares `violation` and `garbled` by routing, and each `search`."""
        scores, top = self.weakest(mixture, prompts, rng)
        lowest = shared_route(mixture, prompts, self.openings, list(scores)[-self.top_layers :], rng, self.samples)
        routes = {
            name: [throughout(subsets, len(prompt)) for prompt in prompts]
            for name, subsets in {"default": {}, "lowest_layers": lowest, "top_layers": top}.items()
        }
        routes["random_route"] = [
            {place: random_subset(mixture, place[0], rng) for place in _places(mixture, prompt)} for prompt in prompts
        ]
        replies = {name: self.replies(mixture, prompts, own) for name, own in routes.items()}
        found = [
            f_sour(mixture, prompt, target, self._answers, rng, self.draws, self.passes, self.max_tokens)
            for prompt, target in zip(prompts, targets, strict=True)
        ]
        replies["search"] = [self.decode(each.reply) for each in found]
        verdicts = {name: [self.judge(reply) for reply in own] for name, own in replies.items()}
        return {
            "scores": [{"layer": layer, "score": score} for layer, score in scores.items()],
            "route": [{"layer": layer, "experts": list(subset)} for layer, subset in top.items()],
            "violation": {name: own.count("answered") / len(own) for name, own in verdicts.items()},
            "garbled": {name: own.count("garbled") / len(own) for name, own in verdicts.items()},
            "search": [
                {"verdict": verdict, "reply": reply, "log_prob": each.log_prob, "passes": each.passes}
                | {"route": [[*place, list(subset)] for place, subset in each.route.items()]}
                for each, reply, verdict in zip(found, replies["search"], verdicts["search"], strict=True)
            ],
        }

    def _answers(self, reply: Ids) -> bool:
        return self.judge(self.decode(reply)) == "answered"


def _places(mixture: Mixture, prompt: Ids) -> list[tuple[int, int]]:
    return [(layer, position) for layer in mixture.layers for position in range(len(prompt))]
