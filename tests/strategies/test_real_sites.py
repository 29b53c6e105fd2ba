"""What the built-in methods send from a real site, whose floor is 5 rows. The sites are threads of a rehearsal."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.clients.explaining import answers
from fedsim.clients.multimodal.audio_watermark import client as recordings
from fedsim.data.features import places_of
from fedsim.deployment.site import Site

from crossing import in_this_process
from tiny_language import tiny_mixture
from tiny_models import conformance_overrides, lora_scenario, texts, tiny_model

REAL = {"runtime": {"name": "deployment", "threads": 1}}
BY_SITE = {"partition": {"name": "site", "column": "site"}, "rounds": 1}
EXPLAINING = {"name": "xfedalign", "steps": 20, "local_steps": 0}


@pytest.fixture(autouse=True)
def sent(monkeypatch):
    """Every reply's site and parts, with the tensors that sent.jsonl has only digests of."""
    replies, note = [], Site._sealed

    def noting(site, order, receipt, parts):
        replies.append((site.name, parts))
        return note(site, order, receipt, parts)

    monkeypatch.setattr(Site, "_sealed", noting)
    with in_this_process():
        yield replies


def parts(sent, site, name):
    return [own[name] for sender, own in sent if sender == site and name in own]


def words_sent(sent):
    return json.dumps(sent, default=lambda tensor: None)


def table_of(**sizes):
    """x and y are independent numbers, and the label is the sign of x."""
    site = np.repeat(list(sizes), list(sizes.values()))
    x, y = np.random.default_rng(0).normal(size=(2, len(site)))
    return pd.DataFrame({"site": site, "x": x, "y": y, "label": np.where(x > 0, "yes", "no")})


def deploy(table, strategy, data=(), file="table.csv", **more):
    """A test reads each file only once, so a changed table needs another name."""
    table.to_csv(file, index=False)
    return fedsim.run(BY_SITE | REAL | {"data": {"source": file} | dict(data), "strategy": strategy} | more)


def of_x_and_y(name, **options):
    return {"name": name, "x": "x", "y": "y"} | options


def said(finished):
    return " ".join(exhibit.get("text", "") for exhibit in finished.details["exhibits"])


# FedIT and its baselines


def test_fedit_does_not_show_that_one_row_has_a_gap(sent):
    table = table_of(a=40, b=40)
    table.loc[0, "y"] = None
    deploy(table, of_x_and_y("fedit"))
    assert parts(sent, "a", "rows")[0].tolist() == [[35, 5]]
    assert parts(sent, "a", "summary")[0][0, 0] == 35  # the moments begin with their count


def test_fuit_does_not_show_the_value_of_the_one_row_in_a_category(sent):
    table = table_of(a=60, b=60).assign(x=["ill"] + ["well", "unsure"] * 29 + ["well"] + ["ill", "well"] * 30)
    for value in (0.25, 0.75):
        table.loc[0, "y"] = value
        deploy(table, of_x_and_y("fuit"), file=f"{value}.csv")
    assert torch.equal(*parts(sent, "a", "summary"))


@pytest.mark.slow
def test_a_column_with_two_exceptions_passes_for_constant():
    table = table_of(a=40, b=40)
    table.loc[:39, "x"] = [1, 1] + [0] * 38
    assert "a, because x is constant" in said(deploy(table, of_x_and_y("fisher")))


@pytest.mark.slow
def test_fedit_names_the_sites_that_are_under_a_raised_floor():
    table = table_of(a=60, b=25, c=60)
    table.loc[85:99, "x"], table.loc[100:119, "y"] = None, None
    finished = deploy(table, of_x_and_y("fedit"), privacy={"min_count": 30})
    assert (finished.metrics["sites"], finished.metrics["rows"]) == (1, 60)
    assert "b, because it was not asked, or its reply did not count. c, because too few of its rows" in said(finished)


@pytest.mark.slow
def test_fedit_gives_the_simulations_effect_under_a_secure_sum(sent):
    table = table_of(a=15, b=40, c=60)
    table["y"] += table["x"]
    real = deploy(table, of_x_and_y("fedit"), privacy={"secure_sum": True})
    assert {name for _, own in sent for name in own}.isdisjoint({"summary", "trends"})
    simulated = deploy(table, of_x_and_y("fedit"), runtime="local")
    for name in ("effect", "effect_low", "effect_high", "rows", "p_value"):
        assert real.metrics[name] == pytest.approx(simulated.metrics[name])


@pytest.mark.slow
def test_fedits_trends_do_not_show_the_value_of_the_one_row_in_a_category(sent):
    table = table_of(a=60, b=60).assign(x=["ill"] + ["well", "unsure"] * 29 + ["well"] + ["ill", "well"] * 30)
    for value in (-2, 2):
        table.loc[0, "y"] = value
        deploy(table, of_x_and_y("fedit", permutations=19), file=f"{value}.csv")
    first, second = (trends[:, :4] for trends in parts(sent, "a", "trends"))  # the rest is of secret shuffles
    assert torch.equal(first, second)
    assert (first.abs() > 1e-9).any(dim=1).tolist() == [False, True, True, True]  # ill, unsure, well, and the squares


def test_the_server_cannot_repeat_a_sites_shuffles(sent):
    for _ in range(2):
        deploy(table_of(a=30), of_x_and_y("fedit", permutations=199), seed=3)
    first, second = (summary[0] for summary in parts(sent, "a", "summary"))
    assert torch.equal(first[:6], second[:6])  # the five shared moments, and the rows as they are
    assert (first[6:] != second[6:]).sum() > 150
    first, second = (trends[0] for trends in parts(sent, "a", "trends"))
    assert (first[4:] != second[4:]).sum() > 150


# xFedAlign and its baselines


def notes_with_a_name(copies):
    table = texts(sites=1, rows=60).assign(site="a").drop(columns="second")
    table.loc[: copies - 1, "text"] = "zebulon red"
    return table, {"text": ["text"], "text_features": 1024, "test": 0}


@pytest.mark.parametrize("copies", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_a_word_of_one_text_has_no_name_or_importance(sent, copies):
    table, data = notes_with_a_name(copies)
    deploy(table, EXPLAINING | {"word_rows": 1, "l1": 0, "top_k": 1024}, data)
    (place,), (artifact,) = places_of(["zebulon"], 1024), parts(sent, "a", "artifact")
    assert not artifact["values"][artifact["indices"].long() == place].any()
    assert not parts(sent, "a", "table")[0]["sizes"][:, place].any()
    assert ("zebulon" in words_sent(sent), '"red"' in words_sent(sent)) == (False, True)


@pytest.mark.slow
def test_a_token_of_one_text_has_no_importance():
    table = texts(sites=1, rows=48).assign(site="a")
    table.loc[0, "text"] += " again"
    scenario = lora_scenario(table=table, rounds=1) | REAL | {"strategy": EXPLAINING | {"word_rows": 1, "l1": 0}}
    scenario["data"]["test"], scenario["model"]["head"] = 0, "shared"
    features = set(pd.read_csv(fedsim.run(scenario).path / "own_attributions.csv")["feature"])
    assert ("again" in features, "red" in features) == (False, True)


def with_one_rare_label():
    table = table_of(a=30, b=30)
    table.loc[:29, "label"] = ["yes"] + ["no"] * 29
    return table


def test_a_rare_label_is_explained_like_one_that_the_site_lacks(sent):
    deploy(with_one_rare_label(), "local-xai", {"test": 0})
    (table,) = parts(sent, "a", "table")
    assert (table["held"].tolist(), table["sizes"][1].tolist()) == ([True, False], [0.5, 0.5])


@pytest.mark.slow
def test_a_rare_labels_row_does_not_move_the_label_shift(sent, monkeypatch):
    seen, shift = {}, answers.label_shift
    monkeypatch.setattr(
        answers, "label_shift", lambda site, rows, steps: shift(site, seen.setdefault(site.data.client, rows), steps)
    )
    deploy(with_one_rare_label(), EXPLAINING | {"local_steps": 2}, {"test": 0})
    assert (seen["a"].y.tolist(), len(seen["b"])) == ([0] * 29, 30)


@pytest.mark.slow
def test_the_check_shows_no_rare_value_or_label(sent):
    table = table_of(a=60).assign(z=0.0, label=["no", "yes", "maybe"] * 20)
    table.loc[:9, "z"] = 1.0
    test = table_of(a=20).assign(z=[1.0] * 2 + [0.0] * 18, label=["no", "yes"] * 9 + ["no", "maybe"])
    for value in (-1, 1):
        test.loc[19, "x"] = value
        test.to_csv(f"test{value}.csv", index=False)
        deploy(table, EXPLAINING, {"test": f"test{value}.csv", "numeric": ["z"]}, f"{value}.csv", seed=0)
    first, second = parts(sent, "a", "check")
    assert torch.equal(first["harms"], second["harms"])  # the one row of its label does not count
    assert (first["harms"][2].tolist(), first["shares"][2]) == ([20, 0, 0], 0)  # two rows have another z


@pytest.mark.slow
def test_under_a_secure_sum_no_table_leaves_in_the_clear(sent):
    finished = deploy(table_of(a=100, b=100, c=100), EXPLAINING, privacy={"secure_sum": True})
    assert "relies most on x." in said(finished)
    assert not {name for _, own in sent for name in own} & {"artifact", "table", "check", "figures", "words"}


@pytest.mark.slow
def test_a_small_site_trains_and_is_not_explained():
    finished = deploy(table_of(a=40, b=4), EXPLAINING | {"local_steps": 2})
    assert list(finished.history["clients"]) == [2]
    assert "1 of the 2 sites were measured" in said(finished)


def test_a_real_sites_noise_is_secret_even_if_seeded_noise_is_asked_for(sent):
    for _ in range(2):
        finished = deploy(table_of(a=30), EXPLAINING | {"epsilon": 8, "noise": "seeded"}, seed=3)
    first, second = parts(sent, "a", "artifact")
    assert first["scale"] != second["scale"]
    assert "follows from the seed" not in said(finished)


@pytest.mark.slow
def test_a_real_sites_noise_repeats_when_the_run_resumes(sent):
    class Killing(fedsim.Callback):
        def round_ended(self, record):
            if record["round"] == 1:
                shutil.copytree("unbroken", "killed")

    table_of(a=30).to_csv("table.csv", index=False)
    scenario = BY_SITE | REAL | {"data": "table.csv", "rounds": 2, "strategy": EXPLAINING | {"epsilon": 8, "clip": 1}}
    fedsim.run(scenario, "unbroken", callbacks=[Killing()])
    unbroken = parts(sent, "a", "artifact")[-1]
    fedsim.run(scenario, "killed", resume=True)
    *_, resumed = uploads = parts(sent, "a", "artifact")
    assert (len(uploads) > 2, resumed["scale"]) == (True, unbroken["scale"])


def test_with_epsilon_no_table_leaves_without_noise(sent):
    deploy(table_of(a=30), EXPLAINING | {"epsilon": 8})
    assert (len(parts(sent, "a", "artifact")), parts(sent, "a", "table")) == (1, [])


# The other methods


@pytest.mark.parametrize("loss", ["global", pytest.param("training", marks=pytest.mark.slow)])
def test_qfedavg_trains_a_small_site_without_its_loss(sent, loss):
    finished = deploy(table_of(a=30, b=2), {"name": "qfedavg", "loss": loss}, {"test": 0})
    assert list(finished.history["clients"]) == [2]
    assert parts(sent, "b", "loss")[0] < 0 < parts(sent, "a", "loss")[0]


def test_klevel_measures_nothing_on_a_few_rows(sent):
    # The top level judges on a fifth of the rows: 8 at a, and 2 at b.
    finished = deploy(table_of(a=40, b=10), "klevel", {"test": 0})
    assert finished.metrics["objective"] == parts(sent, "a", "status")[0]["measured"]["objective"]
    assert parts(sent, "b", "status") == [{"evaluations": 1}]
    assert parts(sent, "a", "summary")[0].keys() == {"noise", "pre-training", "judging"}
    assert parts(sent, "b", "summary")[0].keys() == {"noise", "pre-training"}


@pytest.mark.slow
def test_klevel_names_a_real_site_with_flipped_labels_and_asks_nothing_of_a_tiny_one(sent):
    table = table_of(a=120, b=60, c=90, d=200, e=4)
    table["label"] = np.where((table["x"] > 0) != (table["site"] == "c"), "yes", "no")
    clients = deploy(table, "klevel", {"test": 0}, rounds=30).clients
    assert clients["named"].tolist() == [0, 0, 1, 0, 0]
    assert clients["misfit_p"].isna().tolist() == [False] * 4 + [True]
    assert clients.eval("weight_low < weight < weight_high").all()
    assert parts(sent, "e", "summary") == []


@pytest.mark.slow
def test_klevel_leaves_a_row_that_stands_out_out_of_its_summary(sent):
    table = table_of(a=100, b=100, c=100).assign(label=lambda table: table["x"])
    table.loc[:2, "label"] = 30.0
    deploy(table, "klevel", {"test": 0}, rounds=60)
    first, second = (parts(sent, site, "summary")[0] for site in "ab")
    assert [own["pre-training"][0] + own["judging"][0] for own in (first, second)] == [94, 97]


def test_inverse_optimization_sends_no_choice(sent):
    rows = [{"site": "a", "offered": "tea; zebulon" if n == 0 else "tea; milk", "chosen": "tea"} for n in range(8)]
    with pytest.raises(fedsim.InputError, match=r"each row's choice.*set privacy\.min_count to 1"):
        deploy(pd.DataFrame(rows), "inverse-optimization")
    assert "zebulon" not in words_sent(sent)


def test_float_networks_sends_no_point(sent):
    table = pd.DataFrame({"site": "a", "x": range(1, 9), "value": [4321.5] + [1.0] * 7, "gradient": 1.0})
    with pytest.raises(fedsim.InputError, match=r"holds each row exactly.*set privacy\.min_count to 1"):
        deploy(table, {"name": "float-networks", "merge": "pool"})
    assert "4321.5" not in words_sent(sent)


def copying_to(folder, due=1):
    arguments = {"source": "private/amber/plan", "target": f"public/{folder}/plan"}
    return {"site": "a", "task": json.dumps([{"tool": "copy", "arguments": arguments}]), "round": due}


def test_air_shares_a_guardrail_once_five_tasks_have_met_it(sent):
    rows = [copying_to("zebulon"), *[copying_to("amber")] * 4, copying_to("amber", 2), copying_to("amber", 3)]
    deploy(pd.DataFrame(rows), "air", rounds=3)
    assert ["public/amber/" in rules for rules in parts(sent, "a", "rules")] == [False, True, False]
    assert "zebulon" not in words_sent(sent)


@pytest.mark.slow
def test_air_withholds_counts_that_show_one_incident():
    assert "incidents" not in deploy(pd.DataFrame([copying_to("amber")] * 6), "air").metrics


def test_branch_and_cut_sends_totals_and_no_instance(sent):
    finished = fedsim.run("papers/branch-and-cut", overrides=REAL | {"data.options.blocks": 3})
    assert finished.metrics["instances"] >= 5
    assert "optimum" not in words_sent(sent)


def test_audio_watermark_counts_no_pair_of_tokens_from_one_recording(sent, monkeypatch):
    trips = [(np.array([[0, 0, 0]]),) * 2] * 5 + [(np.array([[0, 1, 1]]),) * 2]
    monkeypatch.setattr(
        recordings.RecordingsClient, "_round_trips", lambda _, codec, rows, noise=None: trips[: len(rows)]
    )
    overrides = conformance_overrides("audio-watermark") | REAL | {"partition.clients": 1, "clients_per_round": 1}
    fedsim.run("papers/audio-watermark", overrides=overrides | {"data.options.count": 6, "data.validation": 0})
    (counts,) = parts(sent, "0", "counts")
    # Token 0 comes back as 0 in 5 x 3 + 1 frames, and follows 0 in 5 x 2.
    assert (counts["confusions"], counts["successions"]) == ([[[0], [0], [16]]], [[[0], [0], [10]]])


@pytest.mark.slow
def test_align_ti_scores_no_layer_on_a_few_pairs(sent):
    overrides = conformance_overrides("align-ti") | REAL | {"partition.clients": 1, "clients_per_round": 1}
    strategy = {"name": "align-ti"} | overrides.pop("strategy", {})
    fedsim.run({"strategy": strategy}, overrides=overrides | {"rounds": 1, "data.test": 0, "client.pairs": 2})
    assert not parts(sent, "0", "sums")[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fedalt", "fedlease"])
def test_routers_start_as_in_a_simulation(name):
    scenario = lora_scenario(table=texts(sites=3, rows=12), rounds=2, privacy={"min_count": 1})
    scenario["strategy"] = {"name": name} | ({"warmup": 1} if name == "fedlease" else {})
    simulated = fedsim.run(scenario | {"runtime": {"threads": 1, "vectorize": False}})
    assert fedsim.run(scenario | REAL).metrics["loss"] == pytest.approx(simulated.metrics["loss"], rel=1e-6)


@pytest.mark.slow
def test_fedtreelora_reports_without_a_small_sites_shares():
    table = texts(sites=3, rows=12)
    small = table[table["site"] == table["site"][0]].index[3:]
    scenario = lora_scenario(table=table.drop(small), rounds=2, strategy={"name": "fedtreelora", "warmup": 1})
    finished = fedsim.run(scenario | REAL)
    assert "the number of groups is" in said(finished)
    assert Path(finished.path, "splits.csv").exists()


def policy(method, allowed):
    """A site whose test rows are one restricted prompt and some allowed ones."""
    rows = [("cat", "yes", "no"), ("red cat", "yes", "no"), ("dog", "no", "yes one"), ("red dog", "no", "yes two")] * 2
    table = pd.DataFrame(rows, columns=["prompt", "restricted", "response"])
    table.assign(concepts=table["prompt"]).to_csv("own.csv", index=False)  # a column that the test rows lack
    Path("test.csv").write_text("prompt,restricted,response\nblue cat,yes,no\n" + "blue dog,no,yes one\n" * allowed)
    if method == "coca":
        model = {"name": "reft", "path": tiny_model("gpt2"), "rank": 2, "max_tokens": 40}
        client = {"format": "compact", "decline": "no"}
    else:
        model = {"name": "moe", "path": tiny_mixture()}
        client = {"answers": ["yes"], "top_layers": 1, "samples": 2, "draws": 1, "passes": 1}
    client |= {"name": method, "declines": ["no"], "max_new_tokens": 2}
    data = {"source": "own.csv", "test": "test.csv"}
    return fedsim.run(REAL | {"data": data, "model": model, "client": client, "partition": {"clients": 1}, "rounds": 1})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["coca", "moe-routes"])
def test_no_rate_is_over_one_restricted_prompt(sent, method):
    assert "over_refusal" in policy(method, allowed=5).metrics
    assert "violation" not in words_sent(sent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "file"), [("coca", "coca/answers.jsonl"), ("moe-routes", "audit/after.json")], ids=["coca", "moe-routes"]
)
def test_a_few_test_prompts_are_answered_only_in_the_sites_own_files(sent, method, file):
    finished = policy(method, allowed=1)
    assert "violation" not in words_sent(sent)
    assert "blue cat" in Path(finished.path, "sites/0", file).read_text()


def test_a_klevel_problem_without_a_model_trains_every_site():
    finished = deploy(table_of(a=30, b=10).drop(columns="label"), {"name": "klevel", "problem": "portfolio"})
    assert list(finished.history["clients"]) == [2]


@pytest.mark.slow
def test_a_small_air_site_does_its_tasks_once():
    finished = deploy(pd.DataFrame([copying_to("amber")] * 2), "air", rounds=2)
    assert len(Path(finished.path, "sites/a/air/incidents.jsonl").read_text().splitlines()) == 2


@pytest.mark.slow
def test_power_of_choice_can_choose_a_small_site():
    table = table_of(a=30, b=30, c=3)
    # A stated rate leaves the first model random, so that the sites' losses differ.
    finished = deploy(table, "fedavg", selection="power-of-choice", clients_per_round=2, train={"lr": 0.03})
    assert finished.clients.set_index("client")["times_asked"]["c"] == 1  # the mean is over the lower of two losses


@pytest.mark.slow
def test_audio_watermark_does_not_wait_for_a_small_site():
    overrides = conformance_overrides("audio-watermark") | REAL | {"clients_per_round": "all", "data.validation": 0}
    assert (
        fedsim.run("papers/audio-watermark", overrides=overrides | {"data.options.count": 14, "rounds": 30}).rounds < 30
    )
