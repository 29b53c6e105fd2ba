"""`model.tune`, convolutional networks and encoder-decoder models."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reloading
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import fedsim
from fedsim.cli.results import describe_federation
from fedsim.data.tokens import PADDING, RESPONSE

from crossing import in_this_process
from support import federation_of, needs_data, refusal_of, run_of
from tiny_models import IMAGE_ARCHITECTURES, scrambled, texts, tiny_model

slow = pytest.mark.slow
GENERATING = {
    "gpt2": "CausalLM",
    "steady gpt2": "CausalLM",
    "llama": "CausalLM",
    "t5": "Seq2SeqLM",
    "bart": "Seq2SeqLM",
}
SIZES = 6, 14
DATA = Path(os.environ.get("FEDSIM_DATA", ""))


def scenario_of(architecture, tune=None, classifies=False, **changes):
    """Two sites of unequal size, which take one step of SGD on all their rows for each of two epochs."""
    sites = np.repeat(["a", "b"], SIZES)
    if architecture in IMAGE_ARCHITECTURES:
        x = np.random.default_rng(0).integers(256, size=(len(sites), 12, 12, 3), dtype=np.uint8)
        np.savez("images.npz", x=x, y=np.arange(len(sites)) % 3)
        rows = {"data": {"source": "images.npz"}, "partition": {"name": "dirichlet", "clients": 2}}
    else:
        table = texts(1, len(sites)).assign(site=sites)
        if architecture in GENERATING and not classifies:
            table = table.assign(output=table["text"].str.split().str[0] + " " + table["second"]).drop(columns="label")
        table.to_csv("texts.csv", index=False)
        rows = {"data": {"source": "texts.csv", "text": ["text"]}, "partition": {"name": "site", "column": "site"}}
    model = {"name": "pretrained", "path": tiny_model(architecture), "tune": tune, "max_tokens": 16}
    train = {"optimizer": "sgd", "lr": 0.05, "batch_size": "full", "epochs": 2}
    return rows | {"seed": 0, "rounds": 2, "model": model, "train": train, "evaluate": {"every": 0}} | changes


def form_of(architecture, classifies=False):
    if architecture in IMAGE_ARCHITECTURES:
        return "ImageClassification"
    return "SequenceClassification" if classifies else GENERATING.get(architecture, "SequenceClassification")


def plain_loss(network, form, x, y):
    """With transformers alone. Texts go one at a time, so nothing is padded."""
    if form == "ImageClassification":
        return cross_entropy(network((x - torch.tensor([0.4, 0.5, 0.6], dtype=x.dtype).view(3, 1, 1)) / 0.2).logits, y)
    losses = []
    for (ids, marks), label in zip(x.long(), y, strict=True):
        ids, is_response = ids[ids != PADDING], marks[ids != PADDING] == RESPONSE
        if form == "SequenceClassification":
            losses.append(cross_entropy(network(ids[None]).logits[0], label))
        elif form == "CausalLM":
            losses.append(cross_entropy(network(ids[None]).logits[0, :-1][is_response[1:]], ids[is_response]))
        else:
            losses.append(network(ids[~is_response][None], labels=ids[is_response][None]).loss)
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("architecture", "tune"),
    [
        ("resnet", "head"),
        ("resnet", "full"),
        pytest.param("steady gpt2", "full", marks=slow),
        ("t5", "full"),
        *(pytest.param(*case, marks=slow) for case in [("bert", "head"), ("bert", "full"), ("bart", "full")]),
        *(pytest.param("convnext", tune, marks=slow) for tune in ("head", "full")),
    ],
)
def test_full_batches_equal_a_plain_fedavg_loop(architecture, tune):
    scenario, form = scenario_of(architecture, tune, runtime={"precision": "float64"}), form_of(architecture)
    federation = federation_of(scenario)
    start, head = federation.initial_weights(), federation.client.model.pretrained.head_names
    sites = [federation.partition.data_of(client, 1).train for client in federation.partition.clients]
    assert len(sites[0]) != len(sites[1])
    labels = {"num_labels": len(federation.partition.dataset.classes)} if head else {}
    server = getattr(transformers, f"AutoModelFor{form}").from_pretrained(tiny_model(architecture), **labels).double()
    server.load_state_dict({name: start[name] for name in head}, strict=False)
    for _ in range(2):
        states = []
        for rows in sites:
            network = copy.deepcopy(server).train(tune == "full")
            optimizer = torch.optim.SGD((network if tune == "full" else network.classifier).parameters(), 0.05)
            for _ in range(2):
                optimizer.zero_grad()
                plain_loss(network, form, rows.x, rows.y).backward()
                optimizer.step()
            states.append(network.state_dict())
        first, second = (len(rows) / sum(map(len, sites)) for rows in sites)
        mean = {name: first * states[0][name] + second * states[1][name] for name in states[0]}
        server.load_state_dict({n: t if states[0][n].is_floating_point() else t.round() for n, t in mean.items()})
    exported = reloading.load(fedsim.run(scenario).path / "models/global", form)
    torch.testing.assert_close(exported.state_dict(), server.state_dict(), rtol=0, atol=1e-6)


def test_only_the_head_of_a_probe_travels():
    assert federation_of(scenario_of("resnet", "head")).client.model.names == (
        "classifier.1.weight",
        "classifier.1.bias",
    )


def test_batchnorms_statistics_travel_as_buffers():
    buffers = federation_of(scenario_of("resnet", "full")).client.model.buffers
    assert {name.rpartition(".")[2] for name in buffers} == {"running_mean", "running_var", "num_batches_tracked"}


def test_tied_weights_travel_once_and_constants_never():
    names = federation_of(scenario_of("bart", "full")).client.model.names
    assert [name for name in names if name.endswith(("shared.weight", "embed_tokens.weight", "lm_head.weight"))] == [
        "model.shared.weight"
    ]
    assert "final_logits_bias" not in names


def test_a_frozen_head_stays_behind_in_full_tuning():
    names = federation_of(scenario_of("bert", "full"), model={"head": "frozen"}).client.model.names
    assert "bert.pooler.dense.weight" in names and not any(name.startswith("classifier") for name in names)


@slow
def test_full_tuning_on_text_leaves_a_vision_tower_behind():
    from tiny_chat import chat_scenario

    scenario = chat_scenario("base", "gemma3")
    names = federation_of(scenario, model={"tune": "full", "lora": None}).client.model.names
    assert names and all("language_model" in name for name in names)


@pytest.mark.parametrize("architecture", ["resnet", "convnext"])
def test_a_convolutional_network_is_probed_by_default(architecture):
    assert "head: only the head trains" in describe_federation("", federation_of(scenario_of(architecture)))


@pytest.mark.parametrize(("train", "lr"), [({}, 5e-5), ({"optimizer": "sgd"}, 1e-3), ({"lr": 0.5}, 0.5)])
def test_full_tuning_has_a_lower_default_rate(train, lr):
    assert federation_of(scenario_of("bert", "full", train=train)).settings.train.lr == lr


@pytest.mark.parametrize(
    ("architecture", "tune", "overrides", "message"),
    [
        ("bert", "full", {"model.lora.rank": 2}, "model.lora: it is for LoRA, but model.tune is full"),
        ("bert", "head", {"model.init": "earlier"}, "model.init: it is for LoRA, but model.tune is head"),
        ("bert", "full", {"model.bits": 8}, "model.bits: it shrinks a frozen backbone"),
        ("bert", "full", {"model.dtype": "bfloat16"}, "model.dtype: it shrinks a frozen backbone"),
        ("bert", "head", {"model.head": "frozen"}, "nothing would train"),
        ("gpt2", "head", {}, "generation has no new head to train"),
        ("resnet", "lora", {}, "model.tune: resnet has no blocks of linear layers"),
        ("resnet", None, {"strategy": "hetlora"}, "model.tune: it is head, but this method trains LoRA adapters"),
        ("bert", "full", {"strategy": "fedtreelora"}, "model.tune: it is full, but this method trains LoRA adapters"),
        ("resnet", "full", {"privacy": {"level": "example", "noise": 1.0}}, "cannot take the BatchNorm2d"),
    ],
)
def test_what_does_not_fit_the_tuning_is_refused(architecture, tune, overrides, message):
    assert message in refusal_of(scenario_of(architecture, tune), **overrides)


def test_a_language_client_refuses_full_tuning():
    from fedsim.clients.language.adapted import Adapted

    with pytest.raises(fedsim.SettingError, match="this method trains LoRA adapters"):
        Adapted(federation_of(scenario_of("gpt2", "full")).client.model)


@pytest.mark.parametrize("architecture", ["resnet", pytest.param("gpt2", marks=slow)])
def test_checkpointing_leaves_full_tuning_alone(architecture):
    scenario = scenario_of(architecture, "full", rounds=1)
    assert run_of(scenario, model={"checkpointing": True}).model_sha256 == run_of(scenario).model_sha256


@pytest.mark.parametrize(
    ("architecture", "tune"),
    [("resnet", "full"), pytest.param("resnet", "head", marks=slow), pytest.param("gpt2", "full", marks=slow)],
)
def test_a_resumed_run_equals_an_unbroken_one(architecture, tune):
    scenario = scenario_of(architecture, tune, strategy="scaffold")
    run_of(scenario, "out", rounds=1)
    assert run_of(scenario, "out", resume=True).model_sha256 == run_of(scenario).model_sha256


@slow
@pytest.mark.parametrize(("architecture", "tune"), [("resnet", "head"), ("resnet", "full"), ("t5", "full")])
@pytest.mark.parametrize(
    "method",
    [
        *({"strategy": name} for name in ("fedprox", "scaffold", "ditto", "local")),
        {"server": {"name": "adam", "lr": 0.01}},
    ],
    ids=str,
)
def test_ordinary_methods_lower_the_loss(architecture, tune, method):
    losses = fedsim.run(scenario_of(architecture, tune, rounds=4, **method)).history["train_loss"]
    assert losses.iloc[-1] < losses.iloc[0]


@slow
def test_fedbn_keeps_each_sites_statistics():
    finished = fedsim.run(scenario_of("resnet", "full", strategy="fedbn"))
    first, second = (load_file(finished.path / f"models/{client}/model.safetensors") for client in "01")
    assert all(torch.equal(first[name], second[name]) for name in first if "convolution" in name)
    assert not any(torch.equal(first[name], second[name]) for name in first if name.endswith("running_mean"))


@slow
@pytest.mark.parametrize(
    ("architecture", "tune"), [("resnet", "head"), ("resnet", "full"), ("gpt2", "full"), ("t5", None)]
)
@pytest.mark.parametrize("runtime", [{"name": "deployment"}, {"name": "ray"}, {"workers": 2}], ids=str)
def test_other_runtimes_give_the_same_model(architecture, tune, runtime):
    plain = {"threads": 1, "chunk": 1, "vectorize": False}
    scenario = scenario_of(architecture, tune, privacy={"min_count": 1}, runtime=plain)
    with in_this_process():
        assert run_of(scenario, runtime=runtime).model_sha256 == run_of(scenario).model_sha256


@slow
@pytest.mark.parametrize(("architecture", "tune"), [("t5", "lora"), ("bert", "head")])
def test_clients_that_share_a_pass_train_as_they_do_alone(architecture, tune):
    scenario = scenario_of(architecture, tune, runtime={"precision": "float64"})
    scenario["model"] |= {"lora": {"dropout": 0.0}} if tune == "lora" else {}
    assert federation_of(scenario).plan.is_batched
    alone = run_of(scenario, runtime={"vectorize": False}).weights
    torch.testing.assert_close(run_of(scenario).weights, alone, rtol=0, atol=1e-6)


def test_full_tuning_goes_on_from_an_exports_head():
    first = fedsim.run(scenario_of("resnet", "full", rounds=1))
    second = federation_of(scenario_of("resnet", "full"), model={"path": str(first.path / "models/global")})
    torch.testing.assert_close(second.initial_weights(), first.weights, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_padding_changes_no_response_of_an_encoder_decoder(architecture):
    federation = federation_of(scenario_of(architecture, "full"))
    network, x = federation.client.model.pretrained, federation.partition.dataset.train.x[:4]
    weights = scrambled(federation.initial_weights())
    assert network.generate(weights, x) == [network.generate(weights, row[None])[0] for row in x]


def test_an_encoder_decoder_reads_a_dialogue_as_plain_text():
    encoder = federation_of(scenario_of("t5")).client.model.pretrained.encoder
    turns = [("user", "red"), ("assistant", "one"), ("user", "again"), ("assistant", "two three")]
    (row,) = encoder.encode_dialogues([[{"role": role, "content": content} for role, content in turns]])
    assert encoder.processor.convert_ids_to_tokens(row.ids) == ["red", "one", "again", "<end>", "two", "three", "<end>"]
    assert row.marks.count(RESPONSE) == 3


@slow
def test_a_models_own_beam_search_is_not_used():
    shutil.copytree(tiny_model("bart"), "base")
    beams = {"num_beams": 4, "min_length": 7, "max_length": 9, "no_repeat_ngram_size": 1, "length_penalty": 2.0}
    file = Path("base/generation_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | beams | {"_from_model_config": False}))
    runs = [run_of(scenario_of("bart"), model={"path": path}) for path in ("./base", tiny_model("bart"))]
    assert fedsim.predict(runs[0], "texts.csv").equals(fedsim.predict(runs[1], "texts.csv"))


def assert_reloads(finished, form, rows, tolerance=1e-5, in_another_process=False):
    """`rows` is a list of texts, or a file of images."""
    (folder,) = finished.path.glob("*/global")
    if in_another_process:
        Path("jobs.json").write_text(json.dumps({"job": [str(folder), form, rows]}))
        done = subprocess.run([sys.executable, reloading.__file__, "jobs.json"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        theirs = json.loads(Path("predicted.json").read_text())["job"]
    else:
        theirs = reloading.predict(folder, form, rows)
    ours = fedsim.predict(finished, rows if isinstance(rows, str) else pd.DataFrame({"text": rows}))
    if form.endswith("LM"):
        assert any(theirs) and ours["prediction"].tolist() == theirs
    else:
        np.testing.assert_allclose(ours.filter(regex="^p_"), theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("architecture", "tune", "classifies"),
    [
        ("resnet", "head", True),
        ("t5", "lora", False),
        *(pytest.param(name, "full", False, marks=slow) for name in ("gpt2", "llama", "t5", "bart", "resnet", "vit")),
        *(pytest.param(name, "lora", False, marks=slow) for name in ("bart", "convnext")),
        *(pytest.param(name, tune, True, marks=slow) for name in ("t5", "bart") for tune in ("lora", "head", "full")),
        *(pytest.param(name, tune, True, marks=slow) for name in ("roberta", "gpt2") for tune in ("head", "full")),
    ],
)
def test_an_export_predicts_the_same_without_fedsim(architecture, tune, classifies):
    train = {"lr": 0.01, "batch_size": "full", "epochs": 3 if classifies else 8}
    finished = fedsim.run(scenario_of(architecture, tune, classifies, rounds=1, train=train))
    rows = "images.npz" if architecture in IMAGE_ARCHITECTURES else ["red one", "fish two two three"]
    assert_reloads(finished, form_of(architecture, classifies), rows)


@slow
@pytest.mark.parametrize("change", [{"dtype": "bfloat16"}, {"bits": 4}], ids=str)
def test_a_probe_on_a_smaller_backbone_reloads(change, monkeypatch):
    finished = run_of(scenario_of("llama", "head", classifies=True), model=change)
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # it cannot repack so small a layer
    assert_reloads(finished, "SequenceClassification", ["red one", "fish two two three"], tolerance=0.02)


@slow
@pytest.mark.parametrize(("architecture", "tune"), [("t5", "lora"), ("bart", "full")])
def test_an_encoder_decoder_learns_to_answer(architecture, tune):
    table = texts(2, 24).assign(output=lambda rows: rows["text"].str.split().str[0] + " again").drop(columns="label")
    scenario = scenario_of(architecture, tune, rounds=10, train={"lr": 0.01, "epochs": 3, "batch_size": 4})
    scenario["model"] |= {"lora": {"targets": "all"}} if tune == "lora" else {}
    table.to_csv("texts.csv", index=False)
    assert fedsim.run(scenario).metrics["rouge1"] > 0.8


def real_run(path, tune, data, **changes):
    """Two clients fine-tune a published model, and their loss falls."""
    model = {"name": "pretrained", "path": path, "tune": tune} | changes.pop("model", {})
    scenario = {"rounds": 3, "data": data, "partition": {"clients": 2}, "model": model, "evaluate": {"every": 0}}
    finished = fedsim.run(scenario | changes)
    assert finished.history["train_loss"].is_monotonic_decreasing
    return finished


@slow
@needs_data("cifar10")
def test_resnet_50_as_a_linear_probe():
    from PIL import Image

    rows = np.load(DATA / "cifar10/train.npz")
    chosen = np.flatnonzero(rows["y"] < 3)[:80]
    x = np.stack([Image.fromarray(image).resize((224, 224)) for image in rows["x"][chosen]])
    np.savez("train.npz", x=x, y=rows["y"][chosen])
    np.savez("new.npz", x=x[:6])
    finished = real_run("microsoft/resnet-50", "head", {"source": "train.npz"})
    assert finished.metrics["accuracy"] > 0.6
    assert_reloads(finished, "ImageClassification", "new.npz", in_another_process=True)


@slow
@needs_data("trec")
@pytest.mark.parametrize(
    ("path", "tune", "form"),
    [("distilbert/distilgpt2", "full", "CausalLM"), ("google-t5/t5-small", "lora", "Seq2SeqLM")],
)
def test_a_published_language_model_learns_what_a_question_asks_for(path, tune, form):
    kinds = {"HUM": "a person", "LOC": "a place", "NUM": "a number"}
    table = pd.read_csv(DATA / "trec/train.csv").query("label in @kinds")
    table = table.assign(response="It asks for " + table["label"].map(kinds))[["text", "response"]]
    table[:120].to_csv("questions.csv", index=False)
    data = {"source": "questions.csv"}
    finished = real_run(path, tune, data, model={"max_tokens": 48}, train={"batch_size": 8})
    assert finished.metrics["rouge1"] > 0.6
    assert_reloads(finished, form, table["text"][120:126].tolist(), in_another_process=True)
