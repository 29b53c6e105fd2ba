"""The client of FedIT and its baselines. It answers a plan: which columns to test, and which summary to make."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fedsim import Client, ClientData, Parts, Reply
from fedsim.clients.independence.baselines import fisher_term, kernel_products, pooled_spearman
from fedsim.clients.independence.moments import SHARED_MOMENTS, site_moments
from fedsim.clients.independence.sample import FEW_VALUES, Floats, Prepared, Variable, prepare
from fedsim.clients.independence.trends import EFFECT_SUMS, site_trends

PLAN, KEY, PLACE, SHARES = "plan", "key", "place", "shares"
"""The parts of an instruction. Without `shares`, the site's weight in each test, it asks for a selection."""
SELECTION, SUMMARY, TRENDS, ROWS, STANDING = "selection", "summary", "trends", "rows", "standing"
"""The parts of a reply."""

_SUMMARIES: dict[str, Callable[..., Any]] = {
    "moments": site_moments,
    "fisher": fisher_term,
    "kernel": lambda sample, features, key: kernel_products(sample, features),
    "spearman": lambda sample, key: pooled_spearman(sample),
}


def blank_reply(plan: dict[str, Any], is_selecting: bool) -> Parts:
    """A test's reply holds only what is to be added up over the sites. Every part but the trends has a row for each."""
    tests = len(plan["tests"])
    shapes = {SUMMARY: (tests, plan["width"]), ROWS: (tests, 2), STANDING: (tests, plan["sites"])}
    if is_selecting:
        shapes = {SELECTION: (tests, SHARED_MOMENTS + 1)}
    elif rows := sum(_trend_rows(plan)):
        shapes[TRENDS] = rows, EFFECT_SUMS + plan["options"]["permutations"] + 1
    return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}


def _trend_rows(plan: dict[str, Any]) -> list[int]:
    return [count + 1 if count else 0 for count in plan["trends"]]


def by_test(parts: Parts, plan: dict[str, Any]) -> list[dict[str, Floats]]:
    """Each test's share of the parts, as views. A test without trends has no entry for them."""
    arrays = {name: tensor.numpy() for name, tensor in parts.items() if name != TRENDS}
    tests = [{name: array[number] for name, array in arrays.items()} for number in range(len(plan["tests"]))]
    if TRENDS in parts:
        for test, trends in zip(tests, parts[TRENDS].split(_trend_rows(plan)), strict=True):
            if len(trends):
                test[TRENDS] = trends.numpy()
    return tests


def columns_of(table: Floats, plan: dict[str, Any], test: Sequence[list[int]]) -> tuple[Variable, Variable, Floats]:
    """x, y and the given columns of one of the plan's tests."""
    x, y = (Variable(table[:, side].astype(np.float64), [plan["categories"][n] for n in side]) for side in test)
    return x, y, table[:, plan["given"]].astype(np.float64)


class IndependenceClient(Client):
    default_model = "none"

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        plan, table = instruction[PLAN], data.train.x.numpy()
        parts = blank_reply(plan, is_selecting=SHARES not in instruction)
        # FUIT's products of h features can be solved for as many values.
        few_values = max(FEW_VALUES, plan["options"].get("features", 0))
        options = plan["options"] | {"key": instruction[KEY]}
        if data.floor.min_count > 1 and "permutations" in options:
            # Each shuffle that the server knew would be one more equation for the rows' values. At a real site the
            # global generators follow its secret.
            options["key"] = random.getrandbits(256)
        for number, (test, out) in enumerate(zip(plan["tests"], by_test(parts, plan), strict=True)):
            columns = columns_of(table, plan, test)
            site = prepare(*columns, plan["selection"], data.client, data.floor, few_values, plan["fewest"])
            if SHARES in instruction:
                _summarise(site, plan["summary"], options, float(instruction[SHARES][number]), instruction[PLACE], out)
            elif site.selecting:
                out[SELECTION][:] = site_moments(site.selecting, **options | {"permutations": 0})
        return Reply(parts, len(data.train))


def _summarise(site: Prepared, summary: str, options: dict[str, Any], share: float, index: int, out: Parts) -> None:
    # Each site writes at its own index, so the sum names those left out and shows nothing else of any one.
    out[STANDING][index] = site.standing
    out[ROWS][1] = site.missing
    if site.tested and share:
        out[ROWS][0] = len(site.tested)
        out[SUMMARY][:] = share * np.asarray(_SUMMARIES[summary](site.tested, **options))
        if TRENDS in out:
            out[TRENDS][:] = site_trends(site.tested, options["permutations"], options["key"])
