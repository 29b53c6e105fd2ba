"""The client of FedIT and its baselines. It answers a plan: which columns to test, and which summary to make."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fedsim import Client, ClientData, Parts, Reply
from fedsim.clients.independence.baselines import fisher_term, kernel_products, pooled_spearman
from fedsim.clients.independence.moments import SELECTING, SHARED_MOMENTS, site_moments
from fedsim.clients.independence.sample import FEW_VALUES, Floats, Prepared, Variable, prepare

PLAN, KEY, PLACE, SHARES = "plan", "key", "place", "shares"
"""The parts of an instruction. Without `shares`, the site's weight in each test, it asks for a selection."""
SELECTION, SUMMARY, ROWS, STANDING = "selection", "summary", "rows", "standing"
"""The parts of a reply."""

_SUMMARIES: dict[str, Callable[..., Any]] = {
    "moments": site_moments,
    "fisher": fisher_term,
    "kernel": kernel_products,
    "spearman": lambda sample, key: pooled_spearman(sample),
}


def blank_reply(plan: dict[str, Any], is_selecting: bool) -> Parts:
    """Every part has a row for each test. A test's reply holds only what is to be added up over the sites."""
    widths = {SUMMARY: plan["width"], ROWS: 2, STANDING: plan["sites"]}
    return {
        name: torch.zeros(len(plan["tests"]), width, dtype=torch.float64)
        for name, width in ({SELECTION: SHARED_MOMENTS + 1} if is_selecting else widths).items()
    }


def columns_of(table: Floats, plan: dict[str, Any], test: Sequence[list[int]]) -> tuple[Variable, Variable, Floats]:
    """x, y and the given columns of one of the plan's tests."""
    x, y = (Variable(table[:, side].astype(np.float64), [plan["categories"][n] for n in side]) for side in test)
    return x, y, table[:, plan["given"]].astype(np.float64)


class IndependenceClient(Client):
    default_model = "none"

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        # The key is sent, not kept: a site that lost it between rounds would test rows that it had selected on.
        plan, key, table = instruction[PLAN], instruction[KEY], data.train.x.numpy()
        parts = blank_reply(plan, is_selecting=SHARES not in instruction)
        arrays = {name: tensor.numpy() for name, tensor in parts.items()}
        # FUIT's products of h features can be solved for as many values.
        few_values = max(FEW_VALUES, plan["options"].get("features", 0))
        options = plan["options"] | {"key": key}
        if data.floor.min_count > 1 and "permutations" in options:
            # Each shuffle that the server knew would be one more equation for the rows' values. At a real site the
            # global generators follow its secret.
            options["secret"] = random.getrandbits(256)
        for number, test in enumerate(plan["tests"]):
            site = prepare(*columns_of(table, plan, test), plan["selection"], key, data.floor, few_values)
            rows = {name: array[number] for name, array in arrays.items()}
            if SHARES in instruction:
                _summarise(site, plan["summary"], options, float(instruction[SHARES][number]), instruction[PLACE], rows)
            elif site.selecting:
                rows[SELECTION][:] = site_moments(site.selecting, 0, plan["options"]["basis"], key, SELECTING)
        return Reply(parts, len(data.train))


def _summarise(site: Prepared, summary: str, options: dict[str, Any], share: float, place: int, out: Parts) -> None:
    # Each site writes in a place of its own, so the sum names those left out and shows nothing else of any one.
    out[STANDING][place] = site.standing
    out[ROWS][1] = site.missing
    if site.tested and share:
        out[ROWS][0] = len(site.tested)
        out[SUMMARY][:] = share * np.asarray(_SUMMARIES[summary](site.tested, **options))
