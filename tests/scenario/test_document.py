from pathlib import Path

import numpy as np
import pytest

from fedsim import InputError
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document

from support import write

IID = {"name": "iid", "size_skew": 0, "shuffle": True, "min_size": 1, "rotate": 0, "noise": 0, "concepts": 1}


def resolved(source, *overrides):
    return build_federation(read_document(source, overrides)).settings.model_dump()


def test_only_data_is_needed():
    settings = resolved({"data": "wine"})
    assert settings["data"]["test"] == 0.2
    assert settings["partition"] == IID | {"clients": 10}
    assert settings["strategy"] == {"name": "fedavg"}
    assert settings["clients_per_round"] == 10
    assert "auto" not in settings["runtime"].values()


def test_overrides_are_dotted_yaml():
    settings = resolved("noniid", "train.lr=1e-3", "model.hidden=[8, 4]", "strategy=fedprox", "strategy.mu=1")
    assert settings["train"]["lr"] == 0.001
    assert settings["model"]["hidden"] == [8, 4]
    assert settings["strategy"] == {"name": "fedprox", "mu": 1}


@pytest.mark.parametrize("override", ["partition=iid", "partition.name=iid", "partition={name: iid}"])
def test_a_new_name_keeps_the_options_that_it_takes(override):
    assert resolved("noniid", override)["partition"] == IID | {"clients": 50}


@pytest.mark.parametrize(
    "overrides", [("partition=iid", "partition.alpha=1"), ("partition.alpha=1", "partition=iid")], ids=str
)
def test_an_option_that_was_asked_for_never_lapses(overrides):
    with pytest.raises(InputError, match=r"partition\.alpha: iid has no such option"):
        resolved("noniid", *overrides)


def test_a_short_form_keeps_the_rest_of_its_block():
    runtime = resolved("noniid", "runtime.threads=3", "runtime=flower")["runtime"]
    assert (runtime["name"], runtime["threads"]) == ("flower", 3)


def test_paths_follow_where_they_were_written():
    write("project/s.yaml", "data: rows.npz")
    for path in ("project/rows.npz", "rows.npz"):
        np.savez(path, x=np.eye(20), y=np.arange(20) % 2)
    assert resolved("project/s.yaml")["data"]["source"] == str(Path("project/rows.npz").resolve())
    assert resolved("project/s.yaml", "data.source=rows.npz")["data"]["source"] == str(Path("rows.npz").resolve())


def test_a_dict_is_not_changed_and_may_hold_numpy_numbers():
    scenario = {"data": "wine", "train": {"lr": np.float32(0.5)}, "seed": np.int64(3)}
    settings = resolved(scenario, "train.epochs=2")
    assert (settings["seed"], settings["train"]["lr"]) == (3, 0.5)
    assert list(scenario["train"]) == ["lr"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding):
    Path("s.yaml").write_bytes("# é\r\ndata: wine\r\nrounds: 7\r\n".encode(encoding))
    assert resolved("s.yaml")["rounds"] == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: wine\nruonds: 3", "line 2: ruonds: unknown key. Did you mean 'rounds'?"),
        ("data: wine\ntrain:\n  lr: 1\n  epoch: 2", "line 4: train.epoch: unknown key. Did you mean 'epochs'?"),
        ("data: wine\nlr: 0.1", "line 2: lr: unknown key. Did you mean 'train.lr'?"),
        ("data:\n  source: wine\n  rounds: 2", "line 3: data.rounds: unknown key. It belongs at the top level"),
        ("data: wine\nrounds: many", "line 2: rounds: it is 'many'. Make it a whole number."),
        ("data: wine\nrounds: true", "rounds: it is True. Make it a whole number."),
        ("data: wine\nrounds: 0", "rounds: it is 0. Make it greater than or equal to 1."),
        ("data: wine\ntrain: {batch_size: big}", "train.batch_size: it is 'big'. Make it a whole number or 'full'."),
        ("data: wine\ntrain: fast", "train: it is 'fast'. Make it a block of `key: value` pairs."),
        ("data: wine\ntrain: {lr: .inf}", "train.lr: it is inf. Make it a finite number."),
        ("data: wine\ntrain: {optimizer: adam, momentum: 0.9}", "train.momentum: only sgd takes it"),
        ("rounds: 3", "s.yaml: data: missing. Name the data"),
        ("", "expected `key: value` lines, found empty"),
        ("data: digit", "line 1: data.source: 'digit' is neither a named set nor a file. Did you mean 'digits'?"),
        ("data: gone.npz", "data.source: there is no file"),
        ("data: {source: wine, test: 20%}", "'20%' is neither a share nor a file"),
        ("data: wine\nstrategy: fedavgg", "line 2: strategy.name: there is no strategy 'fedavgg'. Did you mean"),
        ("data: wine\nstrategy: {name: fedprox, nu: 1}", "strategy.nu: fedprox has no such option. Choose from: mu."),
        ("data: wine\nstrategy: {name: fedprox, mu: -1}", "strategy.mu: it is -1. Make it greater than or equal to 0"),
        ("data: wine\nmodel: {hidden: 64}", "model.hidden: it is 64. Make it a list"),
        ("data: wine\nmodel: cnn", "line 2: model: cnn needs images"),
        ("data: wine\nmodel: none", "none has nothing to train"),
        ("data: wine\npartition: {clients: 143}\nrounds: 1", "143 clients but only 142 training rows. Lower it to 142"),
        ("data: wine\nclients_per_round: 11", "it is 11, but there are only 10 clients"),
        ("data: wine\nquorum: 11", "a round has only 10 clients"),
        ("#" * 300_000, "at most 256 KiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_message_names_the_file_the_place_the_cause_and_the_fix(text, message):
    with pytest.raises(InputError) as caught:
        resolved(write("s.yaml", text))
    assert str(caught.value).startswith("s.yaml")
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonid"], "no such file, and no shipped scenario of that name. Did you mean 'noniid'?"),
        (["."], "this is a folder"),
        (["noniid", "rounds"], "write it as KEY=VALUE"),
        (["noniid", "rounds.x=1"], "rounds is 200, which has no keys"),
        (["noniid", "model.hidden=[1"], "override 'model.hidden=[1', line 1"),
        (["noniid", "train.lr=fast"], "noniid (overridden): train.lr: it is 'fast'"),
        (["noniid", "trian.lr=1"], "noniid (overridden): trian: unknown key. Did you mean 'train'?"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError) as caught:
        resolved(*arguments)
    assert message in str(caught.value)


def test_an_option_in_its_short_form_takes_a_dotted_override():
    document = read_document({"strategy": {"name": "mine", "codec": "mel"}}, ["strategy.codec.bands=20"])
    assert document.values["strategy"]["codec"] == {"name": "mel", "bands": 20}
