"""A site's answers to the server's queries for its tables and measures."""

import random
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedsim import Client, ClientData, Parts, Weights
from fedsim.clients.explaining import artifact, fidelity, membership
from fedsim.clients.explaining.disagreement import label_shift
from fedsim.clients.explaining.gradients import class_gradients, integrated_gradients
from fedsim.clients.explaining.reasons import effects
from fedsim.clients.explaining.shuffling import shuffles
from fedsim.clients.explaining.site import TABLES, Site, layout_of
from fedsim.clients.explaining.surrogate import Surrogate, agreement, softmax
from fedsim.clients.explaining.tables import Array, example_maps, leanings, normalise
from fedsim.clients.explaining.vocabulary import name_features
from fedsim.toolkit.training import as_metric

Maps = Literal["example", "class", "input", "random", "gradients", "reasons"]
METRICS = "figures"
"""The part of an answer that holds a site's metrics."""
AREAS = "deletion_auc", "insertion_auc", "deletion_auc_own", "insertion_auc_own"
_FIDELITY_ROWS, _FIDELITY_ROWS_PRETRAINED = 128, 16
"""Few rows are used, because each goes through the model 86 times."""
_MEASURED_ROWS = 5000


def send_artifact(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """Steps 2 and 4 of the method. This is all that a site sends in a round."""
    site = Site(client, instruction, state, data)
    asked, layout = site.asked, site.layout
    sizes = np.zeros((len(layout.classes), layout.count))
    if len(asked["shuffled"]) < layout.count:
        surrogate, x = _surrogate(site)
        sizes = layout.importances(surrogate.weights, x)
    sizes = artifact.sparsify(_with_shuffled(site, sizes, np.zeros_like(sizes))[0], asked["top_k"], asked["clip"])
    if asked["sigma"]:
        sizes = artifact.add_noise(sizes, asked["sigma"], _noise_source(data, asked["is_secret"]))
    return {"artifact": artifact.pack(sizes, asked["top_k"])}


def send_artifact_to_sum(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """Send the artifact dense and normalised, because secure aggregation cannot add lists of indices."""
    sent = send_artifact(client, instruction, state, data)["artifact"]
    return {"artifact": torch.from_numpy(normalise(artifact.unpack(sent, layout_of(client.model).count), empty=0.0))}


def send_table(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """The site's own table in full, from a `surrogate`, from `gradients`, or from a linear model's `weights`."""
    site = Site(client, instruction, state, data)
    asked, layout, metrics = site.asked, site.layout, {}
    if asked["source"] == "gradients":
        sizes, directions = class_gradients(site)
    else:
        if asked["source"] == "surrogate":
            surrogate, x = _surrogate(site)
            weights, unseen = surrogate.weights, site.sample(data.test or data.train, _MEASURED_ROWS, "agreement").x
            metrics["agreement"] = as_metric(agreement(surrogate(layout.inputs(unseen)), site.scores(unseen)))
        else:
            weights, x = site.weights[asked["matrix"]].numpy(), site.disclosable(data.train.x)
        sizes, directions = _with_shuffled(site, layout.importances(weights, x), layout.directions(weights))
    table = {"sizes": normalise(sizes), "directions": directions, "held": site.class_shares() > 0}
    return {"table": {name: torch.from_numpy(values) for name, values in table.items()}, METRICS: metrics}


def send_table_to_sum(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """The same table and its `agreement`, in a form that adds up."""
    reply = send_table(client, instruction, state, data)
    sizes, directions = (reply["table"][name].numpy() for name in ("sizes", "directions"))
    agreed = reply[METRICS].get("agreement")
    counted = np.zeros(2) if agreed is None else np.array([1.0, agreed])
    sums = {"sizes": sizes, "leanings": leanings(sizes, directions), "agreement": counted}
    return {"table": {name: torch.from_numpy(values) for name, values in sums.items()}}


def send_measures(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    """How good the final tables are on the site's test rows, and what else the report needs."""
    site = Site(client, instruction, state, data)
    asked = site.asked
    metrics = _fidelity(site, instruction[TABLES], asked["maps"]) if len(data.test) else {}
    changes = np.zeros((2, site.layout.count))
    if asked["local_steps"] and (
        rows := site.without_rare_labels(site.sample(data.train, _MEASURED_ROWS, "label shift"))
    ):
        shift = label_shift(site, rows, asked["local_steps"])
        if np.isfinite(shift.distance + shift.by_chance):  # a copy that diverged says nothing about the labels
            metrics |= {"label_shift": shift.distance, "label_shift_by_chance": shift.by_chance}
            changes[:] = shift.gains, shift.reversals
    return {
        METRICS: {name: as_metric(value) for name, value in metrics.items()},
        "membership": torch.tensor(_membership(site)),
        "changes": torch.from_numpy(changes),
        "words": _words(site, set(asked["unnamed"])),
    }


def _noise_source(data: ClientData, is_secret: bool) -> np.random.Generator:
    """The source of an artifact's noise. A real site never uses the run's seed, which would let others remove it."""
    if data.floor.site:  # its global generators follow its own secret, and repeat when it resumes
        return np.random.default_rng(random.getrandbits(256))
    return np.random.default_rng() if is_secret else data.rng("artifact noise")


def _surrogate(site: Site) -> tuple[Surrogate, Tensor]:
    fitting = site.asked["fitting"]
    x = site.disclosable(site.sample(site.data.train, fitting["steps"] * fitting["batch_size"], "surrogate").x)
    return site.surrogate(x, site.scores(x)), x


def _with_shuffled(site: Site, sizes: Array, directions: Array) -> tuple[Array, Array]:
    """A linear model's table, in which the columns that were asked for are measured on the model itself."""
    if columns := site.asked.get("shuffled"):
        sizes[:, columns], directions[:, columns] = 0, 0
        x = site.disclosable(site.sample(site.data.train, site.pairs, "shuffling").x)
        for shuffle in shuffles(site.scores, x, site.layout, columns, site.pairs):
            sizes[:, shuffle.feature] = shuffle.sizes()
            directions[:, shuffle.feature] = shuffle.directions() * site.layout.is_ordered[shuffle.feature]
    return sizes, directions


def _fidelity(site: Site, tables: Weights, kind: Maps) -> dict[str, float]:
    """Evaluate a sample of the sites' tables on this site's rows. The rows take the tables in turn."""
    count = _FIDELITY_ROWS_PRETRAINED if site.client.model.pretrained else _FIDELITY_ROWS
    x = site.sample(site.data.test, max(count, site.data.floor.min_count), "fidelity").x
    predicted, magnitudes = site.scores(x).argmax(axis=1), site.layout.magnitudes(x)

    def areas(maps: Array) -> list[float]:
        curves = fidelity.curves(site.scores, x, maps, site.layout, site.data.rng("ties"))
        return [fidelity.area(each).mean() for each in curves]

    if kind in ("example", "class"):
        turns = np.arange(len(x)) % len(tables["sample"])
        by_row = tables["sample"].numpy()[turns, predicted], tables["own"].numpy()[predicted]
        found = [
            area for rows in by_row for area in areas(example_maps(rows, magnitudes) if kind == "example" else rows)
        ]
    elif kind == "gradients":
        found = 2 * areas(site.layout.total(integrated_gradients(site, x, predicted)))
    elif kind == "reasons":
        reasons = effects(site.scores, x, site.layout, predicted, tables["own"].numpy())
        found = 2 * areas(np.abs(reasons) if site.layout.is_regression else reasons)
    else:
        found = 2 * areas(magnitudes if kind == "input" else np.zeros_like(magnitudes))  # ties fall at random
    return dict(zip(AREAS, found, strict=True)) | {"test_rows": len(site.data.test)}


def _membership(site: Site) -> tuple[int, int, int]:
    if not len(site.data.test):
        return 0, 0, 0
    samples = [site.sample(rows, _MEASURED_ROWS, "membership") for rows in (site.data.train, site.data.test)]
    labels = (np.zeros(len(rows)) if site.layout.is_regression else rows.y.numpy() for rows in samples)
    paired = (rows.take(indices) for rows, indices in zip(samples, membership.matched(*labels), strict=True))
    signals = (membership.signals(site.scores(rows.x), rows.y.numpy()) for rows in paired)
    hits, alarms, pairs = membership.guess_members(*signals)
    return (hits, alarms, pairs) if site.data.floor.admits(pairs, "its test of membership") else (0, 0, 0)


def _words(site: Site, wanted: set[int]) -> list[tuple[int, str]]:
    if not wanted:
        return []
    scores = site.scores(site.data.train.x)
    outputs = scores if site.layout.is_regression else softmax(scores)
    return [
        named
        for column, features in site.layout.texts.items()
        for named in sorted(name_features(site.data.texts(column), outputs, features, wanted, site.word_rows).items())
    ]
