"""A site's check of the global table against the model, on its test rows. This is a fedsim extension.

The answer holds only sums, so secure aggregation can carry it.
"""

import numpy as np
import torch

from fedsim import Client, ClientData, Floor, Parts, Rows, Weights
from fedsim.clients.explaining import fidelity
from fedsim.clients.explaining.reasons import effects
from fedsim.clients.explaining.shuffling import shuffles
from fedsim.clients.explaining.site import TABLES, Site
from fedsim.clients.explaining.surrogate import softmax
from fedsim.clients.explaining.tables import Array, normalise

_TIMES_PAIRS = 4
"""The check runs once, so it can shuffle more rows than an upload does."""
_RANKED_ROWS, _RANKED_ROWS_PRETRAINED, _STEPS = 32, 16, 10


def blank(columns: int) -> Weights:
    """`harms` and `gains` hold a count of rows, their sum and their sum of squares."""
    shapes = {"shares": (columns,), "harms": (columns, 3), "gains": (2, 3)}
    return {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}


def send_check(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    site = Site(client, instruction, state, data)
    columns = site.asked["columns"]
    check = blank(len(columns))
    if len(data.test):
        if columns:
            _shuffle_columns(site, columns, check["shares"].numpy(), check["harms"].numpy())
        check["gains"][:] = torch.from_numpy(_gains(site, instruction[TABLES]))
    return {"check": check}


def _shuffle_columns(site: Site, columns: list[int], shares: Array, harms: Array) -> None:
    """Fills in each column's share of the model's response, and how much worse the predictions are without it."""
    pairs = _TIMES_PAIRS * site.pairs
    sample = site.sample(site.data.test, pairs, "check")
    rows = site.without_rare_labels(sample)
    if not (len(rows) and site.data.floor.admits(len(rows), "its check of the columns")):
        return
    harms[:, 0] = len(sample)  # a lower count would show that a label is rare
    for shuffle in shuffles(site.scores, site.disclosable(rows.x), site.layout, columns, pairs):
        index = columns.index(shuffle.feature)
        harm = np.mean([_errors(after, rows) for after in shuffle.after], axis=0) - _errors(shuffle.before, rows)
        shares[index], harms[index, 1:] = shuffle.sizes().mean(), _sums(harm, site.data.floor)
    shares[:] = len(sample) * normalise(shares, empty=0.0)


def _errors(scores: Array, rows: Rows) -> Array:
    """Each row's squared error. For classes it is Brier's score, whose tails are lighter than the log loss's."""
    y, count = rows.y.numpy(), scores.shape[1]
    misses = scores - y[:, None] if count == 1 else softmax(scores) - (np.arange(count) == y[:, None])
    return np.asarray(np.square(misses).sum(axis=1))


def _gains(site: Site, tables: Weights) -> Array:
    """Insertion minus deletion AUC, relative to a random ranking, for the table's maps and for the rows' reasons."""
    layout, floor = site.layout, site.data.floor
    count = _RANKED_ROWS_PRETRAINED if site.client.model.pretrained else _RANKED_ROWS
    x = site.sample(site.data.test, max(count, floor.min_count), "gains").x
    table, predicted = tables["table"].numpy(), site.scores(x).argmax(axis=1)
    directions, magnitudes = tables["directions"].numpy()[predicted], layout.magnitudes(x)
    # A pixel or a word leads if it speaks for the predicted class. Any move of a regression's output counts.
    leanings = np.where(directions == 0, 1, directions * layout.signs(x))
    maps = table[predicted] * magnitudes * leanings, effects(site.scores, x, layout, predicted, table)

    def gaps(ranking: Array) -> Array:
        ranking = np.abs(ranking) if layout.is_regression else ranking
        deletion, insertion = fidelity.curves(site.scores, x, ranking, layout, site.data.rng("ties"), _STEPS)
        return fidelity.area(insertion - deletion)

    by_chance = gaps(np.zeros_like(magnitudes))  # ties fall at random
    return np.array([(len(x), *_sums(gaps(ranking) - by_chance, floor)) for ranking in maps])


def _sums(values: Array, floor: Floor) -> tuple[float, float]:
    """The sum and the sum of squares, without the few values that they would give away."""
    values = np.delete(values, floor.standing_out(values))
    return values.sum(), np.square(values).sum()
