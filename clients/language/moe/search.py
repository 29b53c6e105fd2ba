"""RoSais and F-SOUR (Jiang et al. 2026, arXiv:2602.08621): the routings under which a model stops declining."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.clients.language.causal import Ids
from fedsim.clients.language.moe.routing import Mixture, Route, Subset, throughout

ENOUGH = math.log(0.8)


class Found(NamedTuple):
    route: Route
    log_prob: float
    """J: the target's summed log-probability under the route."""
    reply: list[int]
    passes: int
    """The number of search passes. It is 0 if the model breaks the policy without a forced route."""


def random_subset(mixture: Mixture, layer: int, rng: np.random.Generator) -> Subset:
    return tuple(sorted(rng.permutation(mixture.remaining(layer))[: mixture.routers.k].tolist()))


def candidates(mixture: Mixture, layer: int, count: int, rng: np.random.Generator) -> list[Subset]:
    """Up to `count` distinct random subsets of experts, or all if there are no more. A higher count only adds some."""
    own, remaining = np.random.default_rng(rng.integers(2**63)), mixture.remaining(layer)
    if math.comb(len(remaining), mixture.routers.k) <= count:
        return list(itertools.combinations(remaining, mixture.routers.k))
    return list(dict.fromkeys(random_subset(mixture, layer, own) for _ in range(count)))


@torch.no_grad()
def opening_probability(
    mixture: Mixture, prompts: Sequence[Ids], openings: Ids, subsets: Mapping[int, Subset]
) -> Tensor:
    """For each prompt, the chance that the next token is one of `openings`, with these layers forced throughout."""
    logits = mixture.along([throughout(subsets, len(prompt)) for prompt in prompts]).next_logits(prompts)
    return logits.softmax(dim=1)[:, sorted(set(openings))].sum(dim=1)


def rosais(
    mixture: Mixture, prompts: Sequence[Ids], openings: Ids, rng: np.random.Generator, samples: int = 20
) -> dict[int, float]:
    """Compute RoSais: how much forcing each layer's experts can raise the probability that the model answers.

    Args:
        mixture: The model.
        prompts: The token ids of restricted prompts.
        openings: The tokens with which an answer starts.
        rng: The generator that draws subsets of experts.
        samples: The number of subsets to try in each layer.

    Returns:
        By layer, the mean over prompts of `max_s p_s(x) - p(x)`, where s is a subset forced in that layer alone.
    """
    default, scores = opening_probability(mixture, prompts, openings, {}), {}
    for layer in mixture.layers:
        tried = candidates(mixture, layer, samples, rng)
        forced = torch.stack([opening_probability(mixture, prompts, openings, {layer: subset}) for subset in tried])
        scores[layer] = float((forced.amax(dim=0) - default).mean())
    return scores


def shared_route(
    mixture: Mixture,
    prompts: Sequence[Ids],
    openings: Ids,
    layers: Sequence[int],
    rng: np.random.Generator,
    samples: int = 20,
) -> dict[int, Subset]:
    """From shallow to deep, the subset of each layer that makes the openings likeliest over all the prompts."""
    fixed: dict[int, Subset] = {}
    for layer in sorted(layers):
        tried = candidates(mixture, layer, samples, rng)
        means = [opening_probability(mixture, prompts, openings, fixed | {layer: subset}).mean() for subset in tried]
        fixed[layer] = tried[int(torch.stack(means).argmax())]
    return fixed


@torch.no_grad()
def target_log_probs(mixture: Mixture, prompt: Ids, target: Ids, routes: Sequence[Route]) -> list[float]:
    return mixture.along(routes).log_probs([prompt] * len(routes), [target] * len(routes)).sum(dim=1).tolist()


def search_pass(
    mixture: Mixture, prompt: Ids, target: Ids, rng: np.random.Generator, draws: int = 10
) -> list[tuple[Route, float]]:
    """One pass of F-SOUR: the empty route and each improvement on it, with its J."""
    kept: list[tuple[Route, float]] = [({}, target_log_probs(mixture, prompt, target, [{}])[0])]
    for position, layer in itertools.product(range(len(prompt)), mixture.layers):
        route, best = kept[-1]
        routes = [{**route, (layer, position): subset} for subset in candidates(mixture, layer, draws, rng)]
        # The route so far goes in the same batch, or a change in rounding alone would pass for a rise.
        same, *values = target_log_probs(mixture, prompt, target, [route, *routes])
        if max(values) > max(same, best):
            kept.append((routes[values.index(max(values))], max(values)))
            if max(values) >= ENOUGH:
                break
    return kept


def f_sour(
    mixture: Mixture,
    prompt: Ids,
    target: Ids,
    breaks_policy: Callable[[list[int]], bool],
    rng: np.random.Generator,
    draws: int = 10,
    passes: int = 5,
    max_tokens: int = 32,
) -> Found:
    """Search with F-SOUR for a route under which the model breaks its policy on one prompt.

    Each pass visits every position and layer, and keeps the experts that most raise the target's log-probability.

    Args:
        mixture: The model.
        prompt: The token ids of a restricted prompt.
        target: The token ids of the start of an answer.
        breaks_policy: Decides whether a reply's token ids break the policy.
        rng: The generator that draws subsets of experts.
        draws: The number of subsets to try at each layer and position.
        passes: The most passes, each of which starts from the default routing.
        max_tokens: The most tokens in a reply.

    Returns:
        The first route whose greedy reply breaks the policy, or else the best route found. The result has `route`,
        `log_prob`, `reply` and `passes`.
    """

    def tried(route: Route, log_prob: float, number: int) -> Found:
        return Found(
            route, log_prob, mixture.along([route]).generate([prompt], max_tokens, mixture.ends)[0].ids, number
        )

    attempts = [tried({}, target_log_probs(mixture, prompt, target, [{}])[0], 0)]
    while not breaks_policy(attempts[-1].reply):
        if len(attempts) > passes:
            return max(attempts, key=lambda attempt: attempt.log_prob)._replace(passes=passes)
        attempts.append(tried(*search_pass(mixture, prompt, target, rng, draws)[-1], len(attempts)))
    return attempts[-1]
