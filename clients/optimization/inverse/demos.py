"""The logs of the shipped scenarios."""

from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field

from fedsim.clients.optimization.inverse.learner import MAX_ITEMS, Learner, Rule
from fedsim.clients.optimization.inverse.sets import Subsets
from fedsim.toolkit.randomness import stream

Items = Annotated[int, Field(ge=4, le=MAX_ITEMS)]


def choices(
    items: Items = 10,
    rows: Annotated[int, Field(ge=2, le=10**6)] = 2000,
    corruptions: Annotated[int, Field(ge=0)] = 2,
    within: Annotated[int, Field(ge=1)] | None = None,
    run_seed: int = 0,
) -> list[dict[str, Any]]:
    """An agent takes the best 2 of 4 random items. On `corruptions` rows it takes the worst 2.

    Those lie `within` so many rows of the start, by default half of all.
    """
    if corruptions > (within := min(within or rows // 2, rows)):
        raise ValueError(f"{corruptions} corruptions do not fit into {within} rows. Lower them, or raise `within`")
    rng, names = stream(run_seed, "choices"), _names(items)
    worth, log = dict(zip(names, rng.random(items).tolist(), strict=True)), []
    false = set(stream(run_seed, "corruptions").permutation(within)[:corruptions].tolist())
    for row in range(rows):
        offered = sorted(names[index] for index in rng.choice(items, 4, replace=False))
        chosen = sorted(offered, key=worth.__getitem__, reverse=row not in false)[:2]
        log.append({"offered": offered, "chosen": chosen, "worth": {item: worth[item] for item in offered}})
    return log


def worst_case(items: Items = 16, against: Rule = "centroid", run_seed: int = 0) -> list[dict[str, Any]]:
    """The log of an adversary who knows the learner: it offers two neighbours in the learner's ranking that no choice
    has ordered yet, and takes the lower. One ranking explains all its choices."""
    if against == "gradient":
        raise ValueError("the adversary needs a learner that keeps comparisons")
    learner, pairs = Learner(_names(items), against, seed=run_seed), []
    index = learner.items.index
    while pair := next((p for p in pairwise(learner.ranking) if not learner.above[index(p[0]), index(p[1])]), None):
        learner.observe(Subsets(pair), {pair[1]: 1})
        pairs.append(pair)
    worth = {item: 1 - rank / items for rank, item in enumerate(learner.ranking)}
    return [{"offered": list(pair), "chosen": pair[1], "worth": {item: worth[item] for item in pair}} for pair in pairs]


def _names(count: int) -> list[str]:
    return [f"item {number:0{len(str(count))}}" for number in range(1, count + 1)]
