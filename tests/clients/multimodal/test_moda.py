import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import cross_entropy

import fedsim
from fedsim.clients.multimodal.moda import Gate, attached, demo, load
from fedsim.clients.multimodal.moda.gate import masks_of
from fedsim.common.randomness import keyed_globals

from reader import follow
from support import ROOT, federation_of, needs_data, refusal_of
from tiny_language import assert_resumes, write_rows
from tiny_models import scrambled, tiny_model
from tiny_vision import answering, in_transformers, picture_rows, plain_inputs, tiny_vlm

KINDS = ("cross-attention", "blind", "self-attention", "mlp")


@pytest.fixture(autouse=True)
def _without_pictures(request, monkeypatch):
    """Drawing takes longer than a tiny run."""
    if "with_reports" not in request.fixturenames:
        monkeypatch.setattr("fedsim.clients.multimodal.moda.pictures.draw", lambda *_: None)


def gate_and_inputs(seed=0, tokens=5, words=3, **options):
    with keyed_globals(seed, "gate"):
        return Gate(8, 2, **options).eval(), torch.randn(2, tokens, 8), torch.randn(2, words, 8)


def scenario(family="llava", rows=None, **changes):
    model = {"path": tiny_vlm(family), "dropout": 0, "lora": {"rank": 2, "dropout": 0}}
    return answering({"name": "moda", "gate_rate": 0.5}, model, rows, **changes)


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 4), st.sampled_from(KINDS))
def test_the_gate_only_turns_down_and_knows_no_order(seed, tokens, words, kind):
    gate, visual, text = gate_and_inputs(seed, tokens, words, kind=kind)
    mask, gated = gate(visual, text), gate.apply_to(visual, text)
    assert gated.shape == visual.shape
    assert 0 <= mask.min() <= mask.max() <= 1
    assert (gated.abs() <= visual.abs()).all()
    torch.testing.assert_close(gate.apply_to(visual.roll(1, 1), text), gated.roll(1, 1))
    torch.testing.assert_close(gate.apply_to(visual, text.roll(1, 1)), gated)


def test_a_zero_matrix_halves_and_the_identity_start_changes_nothing():
    gate, visual, text = gate_and_inputs()
    torch.nn.init.zeros_(gate.to_mask.weight)
    assert torch.equal(gate.apply_to(visual, text), visual / 2)
    assert torch.equal(gate_and_inputs(start="identity")[0].apply_to(visual, text), visual)


def test_one_layer_by_the_formulas():
    gate, visual, text = gate_and_inputs(layers=1)
    (layer,) = gate.layers

    def attend(attention, queries, keys):
        parts = zip(
            (queries, keys, keys), attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
        )
        q, k, v = ((x @ weight.T + bias).unflatten(2, (2, 4)).transpose(1, 2) for x, weight, bias in parts)
        return attention.out_proj(((q @ k.mT / 2).softmax(dim=-1) @ v).transpose(1, 2).flatten(2))

    x = layer.norm1(visual + attend(layer.self_attn, visual, visual))
    x = layer.norm2(x + attend(layer.multihead_attn, x, text))
    x = layer.norm3(x + layer.linear2(torch.nn.functional.gelu(layer.linear1(x))))
    torch.testing.assert_close(gate(visual, text), torch.sigmoid(x @ gate.to_mask.weight.T))


def test_the_count_of_parameters_and_that_layers_start_apart():
    with torch.device("meta"):
        counts = [sum(p.numel() for p in Gate(4096, 16, kind=kind).parameters()) for kind in KINDS[:2]]
    assert counts == [2 * (8 * 4096**2 + 2 * 4096 * 1024 + 1024 + 15 * 4096) + 4096**2] * 2 == [302_114_816] * 2
    assert not torch.equal(*(layer.linear1.weight for layer in Gate(8, 2).layers))


@pytest.mark.parametrize("kind", KINDS)
def test_only_moda_reads_the_question_and_padding_changes_nothing(kind):
    gate, visual, text = gate_and_inputs(kind=kind)
    assert torch.allclose(gate(visual, text), gate(visual, text.flip(0))) == (kind != "cross-attention")
    images, questions = [visual[0, :2], visual[1]], [text[0], text[1, :1]]
    for mask, image, question in zip(masks_of(gate, images, questions), images, questions, strict=True):
        torch.testing.assert_close(mask, gate(image[None], question[None])[0], rtol=0, atol=1e-5)


def test_the_answer_never_reaches_the_gate_and_no_gradient_the_tower():
    first = picture_rows()[0]
    federation = federation_of(scenario(rows=[first, first | {"answer": "no no"}, first | {"question": "say two"}]))
    client, rows = federation.client, federation.partition.dataset.train
    weights = {name: tensor.requires_grad_() for name, tensor in scrambled(federation.initial_weights()).items()}
    by_row = {(q.text, q.answer): rows.take(torch.tensor([n])) for n, q in enumerate(client.read(rows.cells))}
    same, answered, asked = (client.score(weights, by_row[key])["mask"] for key in sorted(by_row))
    assert same == answered != asked
    client.loss(weights, rows, {}, {}).mean().backward()
    assert all(tensor.grad is not None for tensor in weights.values())
    assert all(tensor.grad is None for tensor in client.network.frozen_network().parameters())
    assert not any("vision" in name for name in weights)
    client.sparsity = 0.5
    with_penalty, client.sparsity = client.loss(weights, rows, {}, {}).mean().item(), 0
    figures = client.score(weights, rows)
    assert with_penalty == pytest.approx(figures["loss"] + 0.5 * figures["mask"])


@pytest.mark.parametrize("off", [{"model.gate": "none"}, {"model.start": "identity"}], ids=str)
def test_with_the_gate_off_it_is_the_base_model(off):
    federation, (network, processor) = federation_of(scenario(), **off), in_transformers(tiny_vlm())
    rows = [plain_inputs(processor, row) for row in picture_rows()]
    losses = [cross_entropy(network(**inputs).logits[0, -len(answer) :], answer).item() for inputs, answer in rows]
    figures = federation.client.score(federation.initial_weights(), federation.partition.dataset.train)
    assert figures["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-9)


def test_one_client_is_plain_training_in_peft():
    start = fedsim.run(scenario("idefics3"), "start", overrides={"rounds": 1, "train.lr": 0})
    run, gated = fedsim.run(scenario("idefics3"), "trained"), load(start.path / "gated/global", torch.float64)
    adapter = {name: tensor.requires_grad_() for name, tensor in gated.model.named_parameters() if "lora_" in name}
    optimizer = torch.optim.Adam([{"params": adapter.values()}, {"params": gated.gate.parameters(), "lr": 0.01}], 0.02)
    for _ in range(2):
        optimizer.zero_grad()
        for row in picture_rows():
            inputs, answer = plain_inputs(gated.processor, row)
            with attached(
                gated.model, gated.gate, inputs["input_ids"], gated.processor.tokenizer([row["question"]]).input_ids
            ):
                (cross_entropy(gated.model(**inputs).logits[0, -len(answer) :], answer) / 6).backward()
        optimizer.step()
    theirs = {name.removeprefix("base_model.model.").removesuffix(".default.weight"): t for name, t in adapter.items()}
    torch.testing.assert_close(run.weights, theirs | dict(gated.gate.named_parameters("gate")), rtol=0, atol=1e-6)


def test_a_run_with_dropout_resumes_and_its_export_writes_the_same_with_any_cache():
    run = assert_resumes(scenario() | {"model": {"path": tiny_vlm(), "max_tokens": 16}})
    gated, rows, passes = load(run.path / "gated/global", torch.float64), picture_rows(1), []
    gated.gate.register_forward_hook(lambda *_: passes.append(1))
    answers = [gated.answer(Image.open(row["image"]), row["question"], 8) for row in rows]
    assert len(passes) == len(rows)
    asked = write_rows("asked.jsonl", [{"image": row["image"], "question": row["question"]} for row in rows])
    assert fedsim.predict(run, asked)["prediction"].tolist() == answers
    with gated.asking(Image.open(rows[0]["image"]), rows[0]["question"]) as inputs:
        cached, uncached = (gated.model.generate(**inputs, max_new_tokens=6, use_cache=use) for use in (True, False))
    assert torch.equal(cached, uncached)

    (run.path / "gated/global/gate.safetensors").write_bytes(b"cut")
    for folder, message in (("gated/global", "not a whole gate"), ("gated", "holds no gated model")):
        with pytest.raises(fedsim.InputError, match=message):
            load(run.path / folder)


def test_three_clients_send_the_gate_or_keep_it():
    shared, personal = (
        fedsim.run(scenario(rounds=1, strategy=name), name, overrides={"partition.clients": 3})
        for name in ("fedavg", "moda-personal")
    )
    # 3 blocks x 2 matrices x 2 factors of 2 x 16; and 2 * (8 * 256 + 2 * 16 * 4 + 4 + 15 * 16) + 256
    adapter, gate = 384, 5096
    assert [run.history["bytes_up"][0] for run in (shared, personal)] == [3 * 8 * (adapter + gate), 3 * 8 * adapter]
    gates = [load(folder, torch.float64).gate.to_mask.weight for folder in sorted(personal.path.glob("gated/*"))]
    assert not torch.equal(gates[0], gates[1])
    torch.testing.assert_close(sum(gates) / 3, shared.weights["gate.to_mask.weight"])


@pytest.mark.slow
def test_behind_a_fixed_prompt_only_moda_can_pass_a_half():
    rows = [row | {"answer": ["yes", "no"][number % 2]} for number, row in enumerate(picture_rows(1))]
    given = scenario(rows=rows, rounds=1) | {"data": {"source": "rows.jsonl", "test": "rows.jsonl"}}
    changes = {"client.prompt": "say", "train.steps": 40, "model.lora.targets": "all", "model.layers": 1}
    moda, blind = (fedsim.run(given, kind, overrides=changes | {"model.gate": kind}).metrics for kind in KINDS[:2])
    assert (moda["accuracy"], moda["swapped_accuracy"], blind["accuracy"]) == (1, 0, 0.5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("heads", 3, "3 heads cannot share a width of 16"), ("path", "demo:digit", "Did you mean 'demo:digits'")],
)
def test_a_bad_model_is_refused(key, value, message):
    assert message in refusal_of(scenario(), **{f"model.{key}": value})


def test_a_model_of_text_is_refused():
    assert "reads only text" in refusal_of(scenario(), **{"model.path": tiny_model("llama")})


def test_the_demo_caps_a_blind_model_at_a_half():
    rows = demo.rows(train=20, test=20)
    for side in map(pd.DataFrame, rows.values()):
        assert (side.groupby("image")[["question", "answer"]].nunique() == 2).all(axis=None)
    assert not {row["image"] for row in rows["train"]} & {row["image"] for row in rows["test"]}


def test_the_page_runs_as_written(with_reports, capsys):
    rows = picture_rows(2)
    pd.DataFrame(rows).assign(question=["say $x_$", "<b>say</b> two"] * 2).to_csv("questions.csv", index=False)
    Image.open(rows[0]["image"]).save("photo.jpg")
    follow("papers/moda", f"model.path={tiny_vlm()}", "data.test=0.5")
    assert Image.open("runs/mine/turned-down/1.png").size == (1000, 580)
    assert "What the gate turns down" in str(fedsim.load("runs/mine").details)
    assert capsys.readouterr().out.endswith("torch.Size([1, 64, 576])\n")


@pytest.mark.slow
@needs_data("mnist")
def test_the_mechanism_passes_sixty_percent():
    cells = runpy.run_path(str(ROOT / "benchmarks/vision_language.py"))["mechanism"](Path("out")).set_index("arm")
    assert cells["accuracy"]["moda"] >= 0.6 > 0.5 >= cells["accuracy"]["blind"]
    assert cells["swapped_accuracy"]["moda"] < cells["accuracy"]["moda"]
