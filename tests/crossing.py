"""Every strategy with every feature, and every two features under FedAvg, on tiny inputs and in this process.

    python tests/crossing.py [NAME ...]

records in docs/support.json what `fedsim check` refuses, for the strategies or features named or for all, and runs the
rest. A pair that is accepted must finish and show that the feature took effect. Else it is an error.
"""

import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.cli.results import check_federation
from fedsim.common.errors import describe
from fedsim.data.sources import sharing_sources
from fedsim.deployment import rehearsed_site
from fedsim.deployment.rehearsal import Rehearsal
from fedsim.engine.observer import Observer
from fedsim.engine.run import run_document
from fedsim.runtimes.devices import visits
from fedsim.scenario.document import read_document
from fedsim.strategies import REGISTRY
from fedsim.training import dp_sgd
from fedsim.transforms import compression
from fedsim.transforms.attacks import Attack
from fedsim.transforms.client_level import ClientLevel
from fedsim.transforms.secure_sum import SecureSum

from crossing_code import MARK
from deploying import Threads
from pretend_ray import pretend
from support import ROOT, unbinned
from tiny_models import conformance_overrides

RECORD = ROOT / "docs" / "support.json"
NOT_TRIED = "not tried"
_CODE = ROOT / "tests" / "crossing_code.py"
_SPIES = {
    "noised sum": (ClientLevel, "on_server"),
    "dp-sgd": (dp_sgd, "gaussian_noise"),
    "masked": (SecureSum, "on_client"),
    "encoded": (compression, "compress"),
    "forged": (Attack, "_forged"),
    "agreed": (Attack, "_agreed"),
}
_TINY = {
    "seed": 0,
    "rounds": 2,
    "partition": {"name": "iid"},
    "train": {"lr": 0.05},
    "runtime": {"threads": 1, "workers": 1, "chunk": 2},
}


@dataclass
class Seen:
    """A finished run, and the names of the spies that it called."""

    run: fedsim.Run
    calls: set[str]
    without: Callable[[], fedsim.Run] | None = None
    """The same run without the feature in question."""

    def has_visit(self, *outcomes):
        return any(visit[-1] in outcomes for timeline in self.run.history["timeline"] for visit in timeline)


def _are_alike(first, second):
    """A server with no rows adds up its metrics in another order, and has neither exact AUCs nor the sites' models."""
    deployed = [run.settings["runtime"]["name"] for run in (first, second)].count("deployment")
    ours, theirs = (unbinned(run.metrics) if deployed == 1 else run.metrics for run in (first, second))
    if deployed == 1 and "c_index" in ours:  # real sites can compare only their own rows with each other
        ours, theirs = ({k: v for k, v in own.items() if k not in ("c_index", "loss")} for own in (ours, theirs))
    digest = "global_sha256" if deployed else "model_sha256"
    return getattr(first, digest) == getattr(second, digest) and ours == pytest.approx(theirs, rel=1e-6, abs=1e-7)


def _calls(spy):
    return lambda seen: spy in seen.calls


def _spends(spy):
    return lambda seen: spy in seen.calls and seen.run.metrics["epsilon"] > 0


def _learns_otherwise(seen):
    other = seen.without()
    is_only_a_table = not other.weights and seen.run.details.get("exhibits") != other.details.get("exhibits")
    return is_only_a_table or not _are_alike(seen.run, other)


@dataclass(frozen=True)
class Feature:
    overrides: dict
    shows: Callable[[Seen], bool] | None = None
    """Whether it took effect. A feature without this must leave the result as it was."""
    key: str = ""
    """A scenario has room for one feature of each key."""
    needs: dict = field(default_factory=dict)
    """What the run that it is compared with has too."""
    data: Callable[[], dict] | None = None
    """Writes other data, and gives its block. A method that needs data of its own kind is not tried on it."""


def _attack(name, shows):
    return Feature({"attack": {"name": name, "share": 0.4}}, shows, "attack")


def _level(level, spy):
    return Feature({"privacy": {"level": level, "noise": 0.1, "accountant": "rdp"}}, _spends(spy), "privacy.level")


def _has(metric):
    return lambda seen: seen.run.metrics.get(metric) is not None


def _compares_with_alone(seen):
    """A real site keeps its table to itself."""
    tables = [pd.read_csv(path) for path in seen.run.path.rglob("joining.csv")]
    return bool(tables) and all("gain" in table for table in tables)


def _survival():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(150, 2)), columns=["age", "dose"])
    table.assign(days=rng.exponential(100 * np.exp(table["age"])), died=np.arange(150) % 4 > 0).to_csv(
        "survival.csv", index=False
    )
    return {"source": "survival.csv", "label": "died", "time": "days"}


def _several_labels():
    x = np.random.default_rng(0).normal(size=(75, 4))
    np.savez("labels.npz", x=x, y=(x[:, :3] > 0).astype(int))
    return {"source": "labels.npz", "task": "multilabel"}


_HALF = {"clients_per_round": lambda clients: (clients + 1) // 2}
_ONE_BY_ONE = {"runtime.vectorize": False}
FEATURES = {
    "flower": Feature({"runtime.name": "flower"}, key="runtime", needs=_ONE_BY_ONE),
    "ray": Feature({"runtime.name": "ray"}, key="runtime"),
    "deployment": Feature({"runtime.name": "deployment"}, key="runtime", needs=_ONE_BY_ONE | {"privacy.min_count": 1}),
    "resume": Feature({}),
    "client DP": _level("client", "noised sum"),
    "adaptive clipping": Feature(
        {"privacy": {"level": "client", "noise": 0.1, "accountant": "rdp", "clip_quantile": 0.5}},
        _has("within_clip"),
        "privacy.level",
    ),
    "example DP": _level("example", "dp-sgd"),
    "secure aggregation": Feature({"privacy.secure_sum": True}, _calls("masked")),
    "top-k": Feature({"compression": "top-k"}, _calls("encoded"), "compression"),
    "quantize": Feature({"compression": "quantize"}, _calls("encoded"), "compression"),
    "sign-flip": _attack("sign-flip", _calls("forged")),
    "noise": _attack("noise", _calls("forged")),
    "little-is-enough": _attack("little-is-enough", _calls("agreed")),
    "label-flip": _attack("label-flip", _learns_otherwise),
    "backdoor": _attack("backdoor", lambda seen: "backdoor_success" in seen.run.metrics and _learns_otherwise(seen)),
    "speeds": Feature(
        {"devices.upload": [1e8, 1e9], "devices.download": 1e9, "devices.speed": [10, 100]},
        lambda seen: seen.run.history["clock"].iloc[-1] > 0,
    ),
    "dropout": Feature({"devices.dropout": 0.1}, lambda seen: seen.has_visit(visits.DROPPED)),
    "availability": Feature(
        {"devices.availability": 0.6},
        lambda seen: not seen.run.clients["times_asked"].equals(seen.without().clients["times_asked"]),
        needs={"devices.availability": 1},
    ),
    "partial work": Feature(
        {"devices.deadline": 1, "devices.partial_work": True, "devices.speed": 3},
        lambda seen: seen.has_visit(visits.PARTIAL),
        needs={"train.batch_size": 1},
    ),
    "over-selection": Feature(
        {"devices.over_select": 0.3},
        lambda seen: seen.has_visit(visits.SURPLUS),
        needs=_HALF,
    ),
    "selection": Feature({"selection": "size"}, lambda seen: seen.run.clients["times_asked"].sum() > 0, needs=_HALF),
    "server optimiser": Feature({"server": {"name": "sgd", "lr": 0.5}}, _learns_otherwise),
    "gradient clipping": Feature({"train.clip_norm": 1e-3}, _learns_otherwise),
    "unseen clients": Feature(
        {"evaluate.unseen": 0.15},
        lambda seen: any(name.startswith("unseen_") for name in seen.run.metrics),
        needs={"partition.clients": lambda clients: clients + max(clients // 6, 1), "data.test": 0.2},
    ),
    "folds": Feature({"data.fold": "1/3"}, _learns_otherwise),
    "training alone": Feature({"evaluate.alone": True}, _compares_with_alone, needs={"data.test": 0.2}),
    "survival": Feature({}, _has("c_index"), "task", {"train.batch_size": 2}, _survival),
    "multilabel": Feature({}, lambda seen: seen.run.preparation.task == "multilabel", "task", data=_several_labels),
    "own task": Feature({"data.task": f"{_CODE}:Squares"}, _has("largest"), "task"),
    "own augmentation": Feature({"data.transform": f"{_CODE}:bent"}, _learns_otherwise),
    "own loop": Feature({"client": f"{_CODE}:Loop"}, _learns_otherwise, "client"),
    "ClientApp": Feature(
        {"client": {"name": f"{_CODE}:app", "run_config": {"lr": 0.05, "batch-size": 10}}}, _learns_otherwise, "client"
    ),
    "own transform": Feature({"transforms": f"{_CODE}:Shrink"}, _calls("own transform")),
}


class _Interruption(fedsim.RunError):
    """Not Ctrl-C, after which a deployment's sites would keep waiting."""


class _Interrupting(Observer):
    def round_ended(self, record):
        raise _Interruption


class Subject:
    """One strategy, on the suite's tiny input or on its own."""

    def __init__(self, name, clients=5):
        self.name, self.errors, self._seen = name, {}, {}
        own = conformance_overrides(name)
        options = own.pop("strategy", {})
        self._clients = own.get("partition", {}).get("clients", clients) if "data" in own else clients
        self._clients = own.get("partition.clients", self._clients)  # for a method that needs a large cohort
        everyone = {"partition.clients": self._clients, "clients_per_round": "all", "devices": None}
        self._layers = [own, everyone, {"strategy": {"name": name} | options}]
        if "warmup" in options:
            self._layers.append({"rounds": options["warmup"] + 1})
        self._data = {} if "data" in own else {"source": _images(15 * clients)}
        self._takes_any_data = "data" not in own
        if self.refusal():  # it names columns of the conformance suite's table
            self._data, self._takes_any_data = {"source": "wine"}, False
            assert not self.refusal(), f"{name} cannot run its tiny input: {self.refusal()}"

    def refusal(self, *features):
        """What `fedsim check` says against them, without the place."""
        if not self._takes_any_data and any(FEATURES[name].data for name in features):
            return NOT_TRIED
        try:
            check_federation(self._document(features, features))
        except fedsim.InputError as error:
            reason = str(error.__cause__ if isinstance(error.__cause__, fedsim.SettingError) else error)
            return re.sub(rf"{re.escape(str(_CODE))}:\w+", "your client", reason)
        return None

    def try_together(self, features):
        """Runs them at once, and in halves if that goes wrong."""
        if (error := self.error(features)) is None:
            return
        if len(features) == 1:
            self.errors[features[0]] = error
            return
        self.try_together(features[::2])
        self.try_together(features[1::2])

    def error(self, features):
        try:
            seen = self._run(features, features)
            for name in filter(lambda name: FEATURES[name].shows, features):
                seen.without = lambda name=name: self._run(set(_changing(features)) - {name}, features).run
                if not FEATURES[name].shows(seen):
                    return f"{name} has no effect"
            is_secret = "deployment" in features and "privacy.level" in {FEATURES[name].key for name in features}
            usual = seen.run if is_secret else self._run(_changing(features), features).run
            if not _are_alike(seen.run, usual):
                return f"it ends with {seen.run.metrics}, and an unbroken local run with {usual.metrics}"
        except Exception as error:
            return describe(error)
        return None

    def _document(self, features, beside):
        data = next((FEATURES[name].data() for name in beside if FEATURES[name].data), self._data)
        document = read_document(_TINY | {"data": data})
        for layer in (*self._layers, *(FEATURES[name].needs for name in beside)):
            for key, value in layer.items():
                document.override(key, value(self._clients) if callable(value) else value)
        for name in features:
            if FEATURES[name].key == "client":  # the options of a method's own client go with it
                document.override("client", None)
            for key, value in FEATURES[name].overrides.items():
                document.override(key, value)
        return document

    def _run(self, features, beside):
        key = frozenset(features), frozenset(name for name in beside if FEATURES[name].needs or FEATURES[name].data)
        if key not in self._seen:
            out = Path(tempfile.mkdtemp(dir="."), "run")
            with _spying() as calls:
                if "resume" in features:
                    with suppress(_Interruption):
                        run_document(self._document(features, beside), out, False, _Interrupting())
                run = run_document(self._document(features, beside), out, "resume" in features, Observer())
            failed = [cause for each in run.history.get("dropped", ()) if each == each for cause in each.values()]
            if failed:
                raise fedsim.RunError(f"a client was left out: {failed[0]}")
            self._seen[key] = Seen(run, calls)
        return self._seen[key]


def _changing(features):
    return [name for name in features if FEATURES[name].shows]


def _images(rows):
    rng, labels = np.random.default_rng(0), np.arange(rows) % 3
    np.savez(f"images-{rows}.npz", x=rng.random((rows, 1, 3, 3)) + 0.2 * labels[:, None, None, None], y=labels)
    return f"images-{rows}.npz"


@contextmanager
def _spying():
    calls = set()

    def spy(name, real):
        return lambda *arguments: calls.add(name) or real(*arguments)

    with ExitStack() as stack:
        for name, (owner, attribute) in _SPIES.items():
            stack.enter_context(patch.object(owner, attribute, spy(name, getattr(owner, attribute))))
        MARK.unlink(missing_ok=True)
        yield calls
    if MARK.exists():
        calls.add("own transform")


@contextmanager
def in_this_process():
    """Ray is the stand-in, and a rehearsal's sites are threads."""
    threads, errors = Threads(), []

    def play(role):
        try:
            rehearsed_site.serve(rehearsed_site.Role.model_validate(role))
        except fedsim.RunError:
            pass  # the server says why
        except Exception as error:
            errors.append(error)

    def start(rehearsal, roles):
        for role in json.loads(roles):
            threads.start(lambda role=role: play(role))

    def check(rehearsal):
        if errors:
            rehearsal.dispatcher.sites = []
            raise errors.pop()

    with pytest.MonkeyPatch.context() as monkeypatch, sharing_sources():
        pretend(monkeypatch)
        monkeypatch.setattr(Rehearsal, "_start_child", start)
        monkeypatch.setattr(Rehearsal, "_check_children", check)
        monkeypatch.setattr(Rehearsal, "_stop_children", lambda rehearsal: None)
        yield


def are_alternatives(first, second):
    return FEATURES[first].key and FEATURES[first].key == FEATURES[second].key


def refusals(subject, *beside):
    """By feature, the reason. The strategy's name is left out, so that strategies share their reasons."""
    order = list(FEATURES)
    later = order[order.index(beside[0]) + 1 :] if beside else order
    others = [name for name in later if not any(are_alternatives(name, other) for other in beside)]
    names = "|".join([re.escape(subject.name), REGISTRY[subject.name].target.rpartition(":")[2]])
    named = re.compile(rf"\b({names})\b(?! model)")  # "a Cox model" is a kind of model, and stays
    found = {name: subject.refusal(*beside, name) for name in others}
    return {
        name: reason and re.sub(r"\b[A-Z]\w*Client\b", "its client", named.sub("the strategy", reason))
        for name, reason in found.items()
    }


def _clashes():
    """The pairs that are refused, and those in which one can hide the other by taking the same client away."""
    refused = [(first, second) for first, row in recorded()["features"].items() for second in row]
    return set(map(frozenset, [*refused, *combinations(["dropout", "availability", "over-selection"], 2)]))


def _groups(features):
    """Few runs that cover them all."""
    groups, clashes = [], _clashes()
    for name in features:
        fitting = (
            group
            for group in groups
            if not any(are_alternatives(name, other) or frozenset([name, other]) in clashes for other in group)
        )
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(name)
    return groups


def _row(refusals):
    return {name: reason for name, reason in refusals.items() if reason}


def cross_strategy(name):
    """Its row of the record, which leaves out the features that work, and its errors by feature."""
    subject = Subject(name)
    found = refusals(subject)
    for group in _groups([feature for feature, reason in found.items() if not reason]):
        subject.try_together(group)
    return _row(found), subject.errors


def cross_feature(name):
    """The same for a feature under FedAvg, with each feature that is listed after it."""
    subject = Subject("fedavg", 10 if name == "availability" else 5)  # enough online for a cohort and its spares
    found = refusals(subject, name)
    for other in (other for other, reason in found.items() if not reason):
        if error := subject.error([name, other]):
            subject.errors[other] = error
    return _row(found), subject.errors


def recorded():
    return json.loads(RECORD.read_text("utf-8"))


def _main(names):
    os.environ["FEDSIM_REPORT"] = "0"
    logging.disable(logging.WARNING)
    has_errors = False
    with tempfile.TemporaryDirectory() as folder, chdir(folder), in_this_process():
        for name in names or [*FEATURES, *REGISTRY]:
            part, cross = ("features", cross_feature) if name in FEATURES else ("strategies", cross_strategy)
            record, (row, errors) = recorded(), cross(name)
            record[part] |= {} if errors else {name: row}
            record = {
                key: {each: record[key][each] for each in known if each in record[key]}
                for key, known in (("features", FEATURES), ("strategies", REGISTRY))
            }
            RECORD.write_text(json.dumps(record, indent=1) + "\n", "utf-8", newline="\n")
            print(name, *(f"with {other}: {error}" for other, error in errors.items()), sep="\n  ", flush=True)
            has_errors |= bool(errors)
    return has_errors


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
