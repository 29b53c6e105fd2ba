import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedsim
from fedsim.cli.results import describe_federation
from fedsim.common.files import safe_name
from fedsim.data.tokens import EARLIER, PROMPT, RESPONSE
from fedsim.models.pretrained.encoders import make_encoder
from fedsim.models.pretrained.source import find_source
from fedsim.tasks import IGNORED
from fedsim.tasks.text import Generation

from support import HOSTILE, federation_of, write
from tiny_models import ARCHITECTURES, WORDS, lora_scenario, scrambled, texts, tiny_model

# It stands for a user who has only peft. Each job names a base model, an adapter and the inputs as raw text or pixels.
PLAIN_PEFT = """
import json, sys, numpy, peft, torch, transformers
from PIL import Image
results = {}
for name, job in json.load(open("jobs.json")).items():
    config = peft.PeftConfig.from_pretrained(job["adapter"])
    options = {}
    if job["kind"] == "ImageClassification":
        images = [Image.fromarray(image) for image in numpy.load("images.npz")["x"]]
        inputs = transformers.AutoImageProcessor.from_pretrained(job["adapter"])(images, return_tensors="pt")
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job["adapter"])
        options["pad_token_id"] = tokenizer.pad_token_id
        inputs = tokenizer(*job["texts"], padding=True, return_tensors="pt")
    if job["kind"] != "CausalLM":
        options["num_labels"] = len(json.load(open(job["adapter"] + "/labels.json"))["classes"])
    auto = getattr(transformers, "AutoModelFor" + job["kind"])
    base = auto.from_pretrained(config.base_model_name_or_path, **options)
    results[name] = peft.PeftModel.from_pretrained(base, job["adapter"]).eval()(**inputs).logits.tolist()
assert "fedsim" not in sys.modules
json.dump(results, open("logits.json", "w"))
"""


def refusal(scenario=None, **overrides):
    with pytest.raises(fedsim.InputError) as caught:
        federation_of(scenario or lora_scenario(), **overrides)
    return str(caught.value)


def images():
    rng = np.random.default_rng(0)
    np.savez("images.npz", x=rng.integers(256, size=(24, 12, 12, 3), dtype=np.uint8), y=np.arange(24) % 3)
    return {"data": {"source": "images.npz"}, "partition": {"clients": 4}}


def instructions(rows=8):
    table = texts(rows=rows)
    return table.assign(output=table["text"].str.split().str[0] + " " + table["second"])[["site", "text", "output"]]


def logits_of(finished, client, data):
    """A client's logits, by the path that `fedsim predict --client` takes."""
    from fedsim.data.new_rows import read_new_rows
    from fedsim.engine.prediction import _inputs, restore_client, restore_method
    from fedsim.scenario import schema
    from fedsim.scenario.document import read_document

    document = read_document(finished.path / "scenario.yaml")
    settings = schema.validate(document.values)
    own = restore_client(finished, settings, document)
    weights = restore_method(finished, settings, document, own, client).weights_of(own, client)
    x = None
    if data is not None:
        (block,) = read_new_rows(data, settings, finished.preparation, as_written=False)
        ((_, x),) = _inputs(own.model, block.table, "float32")
    return lambda rows=x: own.predict(weights, rows).detach()


@pytest.mark.slow
def test_every_architecture_trains_and_its_export_gives_the_same_logits_in_plain_peft():
    tree = {"name": "fedtreelora", "warmup": 1, "fixed_c": 2}
    new, jobs, expected = texts(1, 6, seed=5), {}, {}
    cases = {name: (name, {"strategy": tree}) for name in ARCHITECTURES}
    cases["pair"] = "bert", {"strategy": "feddpa", "data.text": ["text", "second"], "model.head": "local"}
    cases["some blocks"] = "bert", {"strategy": tree | {"fixed_c": None, "tau": 0.0}, "model.head": "shared"}
    cases["global"] = "distilbert", {"strategy": "fedprox", "model.head": "shared", "model.lora.targets": "all"}
    for name, (architecture, overrides) in cases.items():
        is_image = architecture == "vit"
        finished = fedsim.run(lora_scenario(architecture, **(images() if is_image else {})), name, overrides=overrides)
        client = "1" if is_image else "s1"
        expected[name] = logits_of(finished, client, "images.npz" if is_image else new)()
        jobs[name] = {
            "adapter": f"{name}/adapters/{client if finished.is_personalised else 'global'}",
            "kind": "ImageClassification" if is_image else "SequenceClassification",
            "texts": [new[column].tolist() for column in overrides.get("data.text", ["text"])],
        }
    finished = fedsim.run(lora_scenario("llama", instructions(), strategy=tree), "causal")
    prompt = "<start> user red one <end> : <start> assistant red"
    ids = make_encoder(find_source(tiny_model("llama"), None), 64).processor(prompt)["input_ids"]
    x = torch.tensor([[[*ids, 3], [PROMPT, *[RESPONSE] * len(ids)]]])
    expected["causal"] = logits_of(finished, "s2", None)(x)
    jobs["causal"] = {"adapter": "causal/adapters/s2", "kind": "CausalLM", "texts": [[prompt]]}

    Path("jobs.json").write_text(json.dumps(jobs))
    done = subprocess.run([sys.executable, "-c", PLAIN_PEFT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "missing adapter keys" not in done.stderr
    for name, logits in json.loads(Path("logits.json").read_text()).items():
        torch.testing.assert_close(torch.tensor(logits), expected[name], rtol=0, atol=1e-5, msg=lambda m, n=name: n + m)
    config = json.loads(Path("bert/adapters/s1/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["modules_to_save"][0]) == (4, 32, "classifier")


@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        ("bert", {"query", "value"}),
        ("roberta", {"query", "value"}),
        ("distilbert", {"q_lin", "v_lin"}),
        ("gpt2", {"c_attn"}),
        ("llama", {"q_proj", "v_proj"}),
    ],
)
def test_default_targets_and_blocks_come_from_the_architecture(architecture, names):
    model = federation_of(lora_scenario(architecture)).client.model
    blocks = 3 if architecture == "bert" else 2
    assert {(m.block, m.name.rpartition(".")[2]) for m in model.module.matrices} == {
        (b, n) for b in range(blocks) for n in names
    }
    assert all(".lora_" in name for name in model.names)


def test_blocks_are_in_order_of_number_not_of_name():
    import transformers

    from fedsim.models.pretrained.anatomy import Anatomy

    with torch.device("meta"):
        anatomy = Anatomy.of(transformers.RobertaForSequenceClassification(transformers.RobertaConfig()), True)
    assert [(m.block, int(m.name.split(".")[3])) for m in anatomy.targets(["query"])] == [(n, n) for n in range(12)]
    assert [matrix.name for matrix in anatomy.head] == ["classifier.dense", "classifier.out_proj"]


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_padding_and_the_other_rows_of_a_batch_change_nothing(architecture):
    federation = federation_of(lora_scenario(architecture), runtime={"precision": "float64"})
    model, x = federation.client.model, federation.partition.dataset.train.x[:8]
    weights = scrambled(model.initial_weights())
    alone = torch.cat([model(weights, row[None]) for row in x])
    torch.testing.assert_close(model(weights, x), alone, rtol=0, atol=1e-6)
    assert not torch.allclose(model(model.initial_weights(), x), alone, atol=1e-3)


def test_checkpointing_and_micro_batches_leave_the_result_alone():
    scenario = lora_scenario(runtime={"precision": "float64"}, rounds=1, strategy="fedprox")
    plain = fedsim.run(scenario).weights
    for overrides in ({"model.checkpointing": True}, {"train.micro_batch": 3}):
        torch.testing.assert_close(fedsim.run(scenario, overrides=overrides).weights, plain, rtol=0, atol=1e-7)
    with_dropout = [{"model.lora.dropout": 0.3, "model.checkpointing": is_on} for is_on in (False, True)]
    assert len({fedsim.run(scenario, overrides=overrides).model_sha256 for overrides in with_dropout}) == 1


@pytest.mark.parametrize("change", [{"dtype": "bfloat16"}, {"bits": 8}, {"bits": 4}], ids=str)
def test_a_smaller_backbone_trains_and_gives_plain_pefts_outputs(change, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    finished, new = fedsim.run(lora_scenario("llama", rounds=1), overrides={"model": change}), texts(1, 16, seed=5)
    assert all(tensor.dtype == torch.float32 and tensor.any() for tensor in finished.weights.values())
    smaller = {"dtype": torch.bfloat16}
    if bits := change.get("bits"):
        options = {f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["score"]}
        smaller = {"quantization_config": BitsAndBytesConfig(**options)}
    inputs = AutoTokenizer.from_pretrained(tiny_model("llama"))(list(new["text"]), padding=True, return_tensors="pt")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # it cannot repack so small a layer
    base = AutoModelForSequenceClassification.from_pretrained(tiny_model("llama"), **smaller)
    theirs = PeftModel.from_pretrained(base, finished.path / "adapters/global").eval()(**inputs).logits.float()
    assert np.corrcoef(logits_of(finished, "s0", new)().flatten(), theirs.detach().flatten())[0, 1] > 0.995


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "centralized", "flwr.serverapp.strategy:FedMedian"])
def test_lora_works_with_ordinary_strategies_and_only_adapters_are_stored(strategy):
    finished = fedsim.run(
        lora_scenario(strategy=strategy, rounds=4, train={"optimizer": "sgd", "batch_size": 4}), "out"
    )
    assert finished.history["train_loss"].iloc[-1] != finished.history["train_loss"].iloc[0]
    assert len(finished.weights) == 12 and all(tensor.any() for tensor in finished.weights.values())
    if strategy == "fedavg":  # 4 clients, 3 blocks, 2 matrices, 2 factors of 2 x 16 floats
        assert finished.history["bytes_up"][0] == 4 * 3 * 2 * 2 * 32 * 4
    assert Path("out/adapters/global/tokenizer.json").is_file()


def test_the_saved_tokenizer_of_a_model_without_a_template_asks_as_in_training():
    from transformers import AutoTokenizer

    finished = fedsim.run(lora_scenario("gpt2", instructions(4), rounds=1, train={"steps": 1}))
    saved, asked = (
        AutoTokenizer.from_pretrained(finished.path / "adapters/global"),
        [{"role": "user", "content": "red"}],
    )
    text = saved.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert text == "### User:\nred\n\n### Assistant:\n"
    assert saved(text)["input_ids"] == finished.build_model().pretrained.encoder.encode_dialogues([asked])[0].ids


def test_clients_and_runs_share_one_backbone_but_not_a_head():
    models = [federation_of(lora_scenario(), seed=seed).client.model.module for seed in (0, 1)]
    assert models[0]._backbone() is models[1]._backbone()
    assert not torch.equal(*(model.get_parameter("classifier.weight") for model in models))


def test_a_regression_predicts_in_the_users_units():
    table = texts().assign(label=lambda rows: 100.5 + 10 * rows["text"].str.count(" "))
    finished = fedsim.run(lora_scenario(table=table, rounds=6), overrides={"model.head": "shared"})
    assert finished.metrics["r2"] > 0.2
    assert fedsim.predict(finished, table)["prediction"].between(80, 160).all()


def test_init_starts_from_an_exported_adapter():
    first = fedsim.run(lora_scenario(strategy={"name": "fedtreelora", "warmup": 1, "fixed_c": 2}), "first")
    scenario = lora_scenario(model={"name": "pretrained", "path": tiny_model(), "init": "first/adapters/s1"})
    table = texts(1, 6, seed=3)
    for seed, lora in ((1, None), (2, {"alpha": 3.0})):
        still = fedsim.run(scenario, overrides={"seed": seed, "rounds": 1, "train.lr": 0, "model.lora": lora})
        np.testing.assert_allclose(
            fedsim.predict(still, table)["p_yes"], fedsim.predict(first, table, client="s1")["p_yes"], atol=1e-5
        )
    assert "has rank 4. Set that" in refusal(scenario, model={"lora": {"rank": 2}})
    assert "Name one adapter, such as" in refusal(scenario, model={"init": "first"})
    assert "fits no adapted matrix" in refusal(scenario, model={"path": tiny_model("gpt2"), "lora": {"targets": "all"}})
    Path("first/adapters/s1/adapter_model.safetensors").write_bytes(b"cut off")
    assert "cannot be read" in refusal(scenario)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.lora.targets": ["q_proj"]}, "no matrix 'q_proj'. They have: query, key, value, dense"),
        ({"model.lora.rnak": 2}, "model.lora.rnak: unknown key. Did you mean 'rank'?"),
        ({"model.lora.rank": 0}, "model.lora.rank: it is 0"),
        ({"model.path": "./gone"}, "there is no such folder"),
        ({"model.max_tokens": 65}, "the model takes 64"),
        ({"model.head": "local"}, "cannot keep a part of the model to itself"),
        ({"data.text": ["text", "second", "site"]}, "one text or a pair"),
        ({"data": {"source": "digits", "text": []}, "partition": "iid"}, "it is a model of text"),
        ({"partition.noise": 0.1}, "noise cannot be added to tokens"),
        ({"data.task": "generation"}, "bert is not a causal language model"),
        ({"model": "mlp", "data.task": "generation"}, "generation needs a language model"),
        ({"model": "mlp", "strategy": "fedtreelora"}, "this method trains LoRA adapters"),
    ],
)
def test_bad_settings_get_one_clear_message(overrides, message):
    assert message in refusal(**overrides)


def test_a_model_that_cannot_be_fetched_leaves_no_folder(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "cannot load the configuration of nobody/nothing" in refusal(model={"path": "nobody/nothing"})
    shutil.copytree(tiny_model(), "copy")
    Path("copy/model.safetensors").write_bytes(b"cut off")
    assert "memory" in describe_federation(
        "", federation_of(lora_scenario(), model={"path": "copy"})
    )  # loads no weights
    with pytest.raises(fedsim.InputError, match=r"model\.path: cannot load the weights of .*copy"):
        fedsim.run(lora_scenario(), "out", overrides={"model.path": "copy"})
    assert not Path("out").exists()


def test_changed_or_missing_weights_are_noticed(caplog):
    shutil.copytree(tiny_model(), "copy")
    scenario = lora_scenario(rounds=1, model={"name": "pretrained", "path": "copy"})
    finished = fedsim.run(scenario, "out")
    tensors = safetensors.torch.load(Path("copy/model.safetensors").read_bytes())
    safetensors.torch.save_file(
        {name: t for name, t in tensors.items() if "pooler" not in name}, "copy/model.safetensors"
    )
    with pytest.raises(fedsim.InputError, match="are not those of files-"):
        fedsim.predict(finished, texts())
    with pytest.raises(fedsim.InputError, match=r"model\.revision was"):
        fedsim.run(scenario | {"rounds": 2}, "out", resume=True)
    fedsim.run(scenario, "no pooler")
    assert "no weights for bert.pooler.dense" in caplog.text
    saved = safetensors.torch.load_file("no pooler/adapters/global/adapter_model.safetensors")
    assert "base_model.model.bert.pooler.dense.weight" in saved
    safetensors.torch.save_file({name: t for name, t in tensors.items() if ".1." not in name}, "copy/model.safetensors")
    with pytest.raises(fedsim.InputError, match=r"lack bert\.encoder\.layer\.1\."):
        fedsim.run(scenario)


def test_sites_names_stay_inside_the_adapters_folder():
    table = texts(5, 4)
    table["site"] = table["site"].map(dict(zip(table["site"].unique(), HOSTILE, strict=True)))
    fedsim.run(lora_scenario(table=table, rounds=1, strategy="local"), "deep/out")
    assert {path.parent.name for path in Path("deep").rglob("adapter_config.json")} == set(map(safe_name, HOSTILE))
    assert [safe_name(name) for name in ("Zürich 2", "../x", "con", "a%")] == ["Zürich 2", "%2E.%2Fx", "%63on", "a%25"]


@given(st.text(min_size=1), st.text(min_size=1))
def test_different_names_get_different_folders(first, second):
    assert Path("a", safe_name(first)).parent == Path("a") and safe_name(first) != ".."
    assert (safe_name(first) == safe_name(second)) == (first == second)


def words_of(tokens, encoder):
    words = encoder.processor.convert_ids_to_tokens(tokens.ids)
    return [
        " ".join(w for w, mark in zip(words, tokens.marks, strict=True) if mark == m)
        for m in (PROMPT, EARLIER, RESPONSE)
    ]


def test_only_the_assistants_turns_are_learnt():
    encoder = make_encoder(find_source(tiny_model("llama"), None), 64)
    turns = [("system", "say"), ("user", "red"), ("assistant", "one"), ("user", "again"), ("assistant", "two three")]
    (tokens,) = encoder.encode_dialogues([[{"role": role, "content": content} for role, content in turns]])
    assert words_of(tokens, encoder) == [
        "<start> system say <end> : <start> user red <end> : <start> assistant "
        ": <start> user again <end> : <start> assistant",
        "one <end>",
        "two three <end>",
    ]


@given(st.integers(1, 30), st.integers(1, 30))
def test_a_cut_row_keeps_the_templates_ends_and_half_the_room_for_its_response(asked, answered):
    encoder = make_encoder(find_source(tiny_model("llama"), None), 16)
    dialogue = [{"role": "user", "content": "red " * asked}, {"role": "assistant", "content": "one " * answered}]
    (tokens,) = encoder.encode_dialogues([dialogue])
    prompt, _, response = words_of(tokens, encoder)
    assert len(tokens.ids) == min(asked + answered + 7, 16) and tokens.is_cut == (asked + answered + 7 > 16)
    assert prompt.startswith("<start> user") and prompt.endswith("<start> assistant")
    assert len(response.split()) >= min(answered + 1, 8)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_loss_is_that_of_transformers_on_the_response(architecture):
    import transformers

    federation = federation_of(lora_scenario(architecture, instructions()))
    client, rows = federation.client, federation.partition.data_of("s0", 1).train
    client.model.module.eval()
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(architecture))
    losses = client.loss(federation.initial_weights(), rows, {}, {})
    for (ids, marks), loss in zip(rows.x.long(), losses, strict=True):
        labels = ids.where(marks == RESPONSE, IGNORED)[ids >= 0]
        torch.testing.assert_close(loss, reference(ids[ids >= 0][None], labels=labels[None]).loss)


@pytest.mark.slow
def test_instruction_tuning_learns_to_answer_and_messages_give_the_same_model(caplog):
    table = texts(2, 24).assign(output=lambda rows: rows["text"].str.split().str[0] + " again")[
        ["site", "text", "output"]
    ]
    overrides = {"model.lora": {"targets": "all", "rank": 8}, "model.max_tokens": 16, "rounds": 10, "train.lr": 0.01}
    finished = fedsim.run(lora_scenario("llama", table), overrides=overrides | {"train.epochs": 3})
    assert finished.metrics["rouge1"] > 0.7
    answers = fedsim.predict(finished, table[["text"]])["prediction"]
    assert (answers == table["output"]).mean() > 0.5
    assert [fedsim.predict(finished, table[row : row + 1])["prediction"][0] for row in range(3)] == answers[:3].tolist()

    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": output}]
        for _, text, output in table.values
    ]
    pd.DataFrame({"site": table["site"], "messages": chats}).to_json("chats.jsonl", orient="records", lines=True)
    short = lora_scenario("llama", table, rounds=1)
    chatting = fedsim.run(short | {"data": {"source": "chats.jsonl", "test": 0.34}})
    assert chatting.model_sha256 == fedsim.run(short).model_sha256
    assert len(fedsim.predict(chatting, pd.DataFrame({"messages": [json.dumps(chats[0][:1])]}))) == 1
    assert "are cut" not in caplog.text
    cut = federation_of(short, model={"max_tokens": 12}).partition.dataset.preparation.truncated_rows
    assert cut == (table["text"].str.count(" ") + 1 + 9 > 12).sum() > 0
    assert f"{cut} of 48 rows are cut" in caplog.text


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ('"hello"', "not a dialogue"),
        ('[{"role": "user"}]', "not a dialogue"),
        ('[{"role": "user", "content": "red"}]', "nothing to learn"),
    ],
)
def test_a_bad_dialogue_is_named(cell, message):
    good = json.dumps([{"role": "user", "content": "red"}, {"role": "assistant", "content": "one"}])
    write("chats.jsonl", "".join(f'{{"messages": {own}}}\n' for own in (good, good, cell, good)))
    problem = refusal(lora_scenario("llama", data={"source": "chats.jsonl"}, partition={"clients": 2}))
    assert "chats.jsonl, line 3, column 'messages'" in problem and message in problem


def test_a_label_of_free_text_is_generation_and_a_few_labels_are_classes():
    rng = np.random.default_rng(0)
    table = texts().assign(label=[" ".join(rng.choice(WORDS, 4)) for _ in range(48)])
    assert federation_of(lora_scenario("llama", table)).settings.data.task == "generation"
    assert federation_of(lora_scenario("llama")).settings.data.task == "classification"


@pytest.mark.parametrize(("words", "task"), [(4, "classification"), (5, "generation")])
def test_a_few_responses_that_are_sentences_are_no_classes(words, task):
    table = texts().drop(columns="label").assign(response=[" ".join([word] * words) for word in WORDS[:2]] * 24)
    assert federation_of(lora_scenario("llama", table), **{"data.label": "response"}).settings.data.task == task


def test_rouge_by_hand_and_in_other_scripts():
    task, statistics = Generation(), Generation().no_statistics()
    # "the cat" in "The cat sat down": precision 1, recall 1/2, so F is 2/3; one of three word pairs gives 1/2.
    task.count_texts(["the cat", "Привет, мир", "你好"], ["The cat sat down.", "привет мир", "你们"], statistics)
    expected = {"rouge1": (2 / 3 + 1 + 1 / 2) / 3, "rouge2": (1 / 2 + 1 + 0) / 3, "rougeL": (2 / 3 + 1 + 1 / 2) / 3}
    assert task.metrics_from(statistics) == pytest.approx(expected)
