import re
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import yaml
from fuzz.inputs import NUMBERS, altered, clearly_refused, damaged, fuzz, nests
from hypothesis import reject
from hypothesis import strategies as st

from fedsim import InputError
from fedsim.cli.results import describe_federation
from fedsim.common.registry import KINDS
from fedsim.comparison.running import check_comparison
from fedsim.data import NAMED_SETS
from fedsim.engine.build import build_federation
from fedsim.scenario import options, yaml_text
from fedsim.scenario.document import read_document
from fedsim.scenario.schema import Settings

from support import write

OURS = {
    "strategy": [
        *("fedavg", "fedprox", "scaffold", "median", "trimmed-mean", "krum", "multi-krum", "geometric-median"),
        *("norm-clip", "fedavgm", "fedadam", "fednova", "feddyn", "moon", "qfedavg", "fedasync", "fedbuff", "finetune"),
        *("fedper", "fedrep", "ditto", "ifca", "heterofl", "local", "centralized", "dsgd", "gradient-tracking"),
    ],
    "model": ["linear", "mlp", "cnn"],
    "partition": ["iid", "dirichlet", "shards", "site"],
    "selection": list(KINDS["selection"].built_in()),
}
"""The names that a generated scenario may use. They need no model but fedsim's own, and no data but the test's."""
BASE = {
    "data": {"source": "rows.npz"},
    "partition": {"name": "iid", "clients": 4},
    "model": {"name": "mlp", "hidden": [3]},
}
FEATURES = [
    {"seed": 1, "rounds": 2, "clients_per_round": 3, "quorum": 2, "evaluate": {"every": 1}, "runtime": {"chunk": 2}},
    {"train": {"optimizer": "adam", "lr": 0.1, "schedule": {"name": "cosine", "warmup": 1}, "class_weights": {"0": 2}}},
    {"data": {"source": "rows.csv", "label": "y", "test": 0.25, "labels": {"0": "no"}, "encoding": "utf-8"}},
    {"strategy": {"name": "fedprox", "mu": 0.1}, "server": {"name": "adam", "lr": 0.1}},
    {"strategy": "dsgd", "topology": {"name": "random", "p": 0.9}},
    {"strategy": "dsgd", "topology": [["0", "1"], ["1", "2"], ["2", "3"]]},
    {"privacy": {"level": "client", "noise": 1, "clip": 1, "accountant": "rdp"}},
    {"privacy": {"secure_sum": True}, "attack": {"name": "backdoor", "share": 0.3, "target": 1}},
    {"compression": {"name": "top-k", "share": 0.5}, "attack": "sign-flip"},
    {"devices": {"speed": {"low": 1, "high": 2}, "upload": [1, 2], "tiers": {"phone": 1}, "deadline": 9}},
    {"compare": {"seeds": [0], "arms": {"a": {}, "b": {"strategy": "median"}}, "grid": {"train.lr": [0.1]}}},
]
SAMPLES = st.sampled_from([BASE | feature for feature in FEATURES])
WORDS = ["", " ", "x", "y", "0", "a\0b", "\ud800", "x" * 300, "rows.csv", "rows.npz"]
WORDS += ["auto", "all", "full", "hex", "idna"]
WORDS += ["ring", "torus", "star", "quantize", "example", "float64", "regression", "phone", "balanced", "yogi", "site"]
KEYS = st.sampled_from(["name", "source", "grid", "low", "share", "base", "train.lr", "a.b", "", ".", "0", "\ud800"])
LEAVES = NUMBERS | st.sampled_from([None, True, False, *WORDS])
VALUES = NUMBERS | LEAVES | nests(LEAVES, KEYS)
PIECES = [*b'- [ ] { } , ? & * &a *a ! !!int !!str | > % # " \' "\\U99999999" <<: --- .inf'.split()]
PIECES += [b"\n", b"\t", b": ", b"  ", b"\xc2\x85", b"\xef\xbb\xbf", b"%YAML 1.2\n---\n"]


@pytest.fixture(autouse=True)
def _rows():
    x, y = np.random.default_rng(0).normal(size=(24, 4, 4)), np.arange(24) % 2
    np.savez("rows.npz", x=x, y=y, site=np.arange(24) % 3)
    write("rows.csv", "x,site,y\n" + "".join(f"{row / 7},{row % 3},{row % 2}\n" for row in range(24)))


@cache
def others_names():
    names = {name for kind in KINDS.values() for name in kind.entries()} | NAMED_SETS.keys() | {"ray", "deployment"}
    return names - {name for own in OURS.values() for name in own} - {"sgd", "adam", "adamw"}


def stays_at_home(value):
    """Whether it names no code, model, data or address but the test's own."""
    if isinstance(value, dict):
        return all(not key.endswith("address") and stays_at_home(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(stays_at_home, value))
    return not isinstance(value, str) or not (value in others_names() or re.search(r"[:/\\~]|\.\.|\.py", value))


def check(content, overrides=()):
    """What `fedsim check` does. Gives the resolved settings."""
    Path("s.yaml").write_bytes(content if isinstance(content, bytes) else yaml_text.dump(content).encode())
    document = read_document("s.yaml", overrides)
    if not stays_at_home(document.values):
        reject()
    federation = build_federation(document) if document.values.get("compare") is None else check_comparison(document)[0]
    describe_federation(document.label, federation).encode()
    return federation.settings.model_dump()


def check_or_refuse(content, overrides=()):
    with clearly_refused():
        resolved = check(content, overrides)
        assert yaml_text.parse(yaml_text.dump(resolved).encode().decode(), "resolved")[0] == resolved


def keys_of(block, prefix=""):
    for key, field in block.model_fields.items():
        yield prefix + key
        for form in (field.annotation, *getattr(field.annotation, "__args__", ())):
            yield from keys_of(form, f"{prefix}{key}.") if hasattr(form, "model_fields") else ()


SETTINGS = [key for key in keys_of(Settings) if key != "runtime.address"]


@pytest.mark.parametrize("feature", FEATURES, ids="+".join)
def test_the_samples_are_valid(feature):
    assert check(BASE | feature)["partition"]["clients"] == 4


@fuzz(30, altered(SAMPLES, VALUES))
def test_a_scenario_with_any_values_is_built_or_refused(values):
    check_or_refuse(values)


@fuzz(30, SAMPLES, st.sampled_from(SETTINGS), st.sampled_from(["", "", "", ".name", ".0", "."]), VALUES)
def test_any_override_is_applied_or_refused(values, key, ending, value):
    check_or_refuse(values, [f"{key}{ending}={yaml_text.dump(value)}"])


@fuzz(20, st.sampled_from([(kind, name) for kind, names in OURS.items() for name in names]), st.data())
def test_any_option_of_a_method_is_taken_or_refused(method, data):
    kind, name = method
    taken = options.parameters_of(resolve_name(KINDS[kind].built_in()[name].target))
    names = st.sampled_from([option for option in taken if option not in KINDS[kind].provided] or ["other"])
    block = data.draw(st.dictionaries(names, NUMBERS | st.lists(NUMBERS, max_size=2) | VALUES, min_size=1, max_size=1))
    check_or_refuse(BASE | {"clients_per_round": 3, kind: {"name": name} | block})


TEXTS = st.builds(
    lambda values, is_flow: yaml.dump(values, default_flow_style=is_flow).encode(),
    SAMPLES,
    st.sampled_from([None, False]),
)


@fuzz(35, damaged(TEXTS, PIECES))
def test_a_damaged_scenario_is_built_or_refused(content):
    check_or_refuse(content)


ANY_TEXT = st.text(st.characters(codec="utf-8", min_codepoint=1)) | st.sampled_from(["<<", "1", "~", "no", "1e3"])
SCALARS = st.none() | st.booleans() | st.integers(-(10**29), 10**29) | st.floats(allow_nan=False) | ANY_TEXT


@fuzz(20, nests(SCALARS, ANY_TEXT))
def test_what_is_dumped_is_read_back_here_and_by_pyyaml(value):
    text = yaml_text.dump(value)
    assert yaml_text.parse(text, "s.yaml")[0] == value == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r'data: "C:\U99999999"', "line 1, column 12: .* out of range"),
        ("%YAML 1." + "1" * 5000 + "\n---\n", "line 1, .* out of range"),
        (r'data: "rows\0.npz"', "line 1, column 7: .* NUL or half of a character"),
        (r'data: "\ud800"', "line 1, column 7: .* NUL or half of a character"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "over 10,000,000 characters"),
        (f"? {'x' * 100_000}\n: [{'{a: 1}, ' * 100}]", "over 10,000,000 characters"),
        (yaml_text.dump(BASE | {"strategy": "dsgd", "topology": {"name": "random", "p": 1e-20}}), "Raise it to about"),
    ],
    ids=range(7),
)
def test_a_faulty_scenario_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        check(text.encode())


def test_a_quoted_merge_key_is_a_plain_key_and_a_pair_of_escapes_is_one_character():
    assert yaml_text.parse(r"""{'<<': "\ud83d\ude00"}""", "s.yaml")[0] == {"<<": "\N{GRINNING FACE}"}
