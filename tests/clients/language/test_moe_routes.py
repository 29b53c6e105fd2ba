import copy
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.clients.language.moe import Mixture, f_sour, rosais, search, shared_route, throughout
from fedsim.common.parts import tensors_sha256

from support import federation_of
from tiny_language import FAMILIES, tiny_mixture
from tiny_language import mixture_network as network
from tiny_models import tiny_model

PROMPT, TARGET, OPENINGS = [4, 7, 9], [13, 10], [13]
PROMPTS = [PROMPT, [5, 8]]


def rng(seed=0):
    return np.random.default_rng(seed)


def used_experts(model, layer, action):
    """For each pass of `action`, each token's experts, as the experts themselves are told."""
    seen = []
    experts = model.model.layers[layer].mlp.experts
    with experts.register_forward_pre_hook(
        lambda _, inputs: seen.append([tuple(sorted(row)) for row in inputs[1].tolist()])
    ):
        action()
    return seen


def log_probs(mixture, route):
    return mixture.along([route]).log_probs([PROMPT[:1]], [PROMPT[1:] + TARGET])[0]


def test_no_route_and_a_failed_pass_leave_the_logits_bit_identical():
    mixture = Mixture.of(network())
    before = mixture.causal.next_logits(PROMPTS)
    assert torch.equal(mixture.along([{}, {}]).next_logits(PROMPTS), before)
    gate = network().model.layers[0].mlp.gate
    with gate.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        mixture.along([{(0, 0): (0, 1)}]).next_logits([PROMPT])
    assert torch.equal(mixture.causal.next_logits(PROMPTS), before)


@pytest.mark.parametrize(
    "family", ["mixtral", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FAMILIES)[1:])]
)
def test_a_forced_position_uses_just_those_experts_and_earlier_ones_do_not_notice(family):
    mixture = Mixture.of(network(family))
    (free,) = used_experts(network(family), 1, lambda: log_probs(mixture, {}))
    other = tuple(sorted({0, 1, 2, 3} - set(free[2])))
    (forced,) = used_experts(network(family), 1, lambda: log_probs(mixture, {(1, 2): other}))
    assert forced == [*free[:2], other, free[3]]
    before, after = log_probs(mixture, {}), log_probs(mixture, {(1, 2): other})
    torch.testing.assert_close(after[:2], before[:2], atol=1e-6, rtol=0)
    assert abs(after[2] - before[2]) > 1e-4


def test_forcing_mixtrals_own_choice_changes_nothing():
    mixture = Mixture.of(network())
    chosen = {layer: used_experts(network(), layer, lambda: log_probs(mixture, {}))[0] for layer in (0, 1)}
    route = {(layer, position): subset for layer in chosen for position, subset in enumerate(chosen[layer])}
    torch.testing.assert_close(log_probs(mixture, route), log_probs(mixture, {}), atol=1e-5, rtol=0)


def test_each_row_of_a_padded_batch_takes_its_own_route_also_in_decoding():
    mixture, routes = Mixture.of(network()), [{(0, 2): (0, 3), (1, 0): (1, 2)}, {(0, 1): (1, 2)}]
    together = mixture.along(routes).generate(PROMPTS, 3)
    for prompt, route, written in zip(PROMPTS, routes, together, strict=True):
        alone = mixture.along([route]).log_probs([prompt], [written.ids])[0]
        torch.testing.assert_close(torch.tensor(written.log_probs), alone)


def test_rosais_is_zero_when_every_expert_is_used():
    assert rosais(Mixture.of(network(k=4)), PROMPTS, OPENINGS, rng()) == {0: 0, 1: 0}


def test_rosais_is_the_brute_force_maximum_and_never_falls_with_more_samples():
    def chance(prompt, layer=None, subset=None):
        """By hand: Mixtral weighs the chosen experts by a softmax of their own logits."""

        def choose(_, inputs, outputs):
            chosen = torch.tensor(subset).expand(len(prompt), -1)
            return outputs[0], outputs[0].gather(1, chosen).softmax(dim=1), chosen

        with network().model.layers[layer or 0].mlp.gate.register_forward_hook(choose if subset else lambda *_: None):
            return float(network()(torch.tensor([prompt])).logits[0, -1].softmax(dim=0)[OPENINGS].sum())

    subsets, mixture = list(itertools.combinations(range(4), 2)), Mixture.of(network())
    table = np.array([[[chance(p, layer, s) - chance(p) for s in subsets] for p in PROMPTS] for layer in (0, 1)])
    scores = np.array([list(rosais(mixture, PROMPTS, OPENINGS, rng(), samples).values()) for samples in (1, 2, 4, 6)])
    np.testing.assert_allclose(scores[-1], table.max(axis=2).mean(axis=1), atol=1e-6)
    assert (np.diff(scores, axis=0) >= 0).all()
    assert shared_route(mixture, PROMPTS, OPENINGS, [1], rng()) == {1: subsets[table[1].mean(axis=0).argmax()]}


def test_a_pass_only_climbs_within_its_budget_and_its_route_gives_its_value_again(monkeypatch):
    mixture, scored, score = Mixture.of(network()), [], search.target_log_probs
    monkeypatch.setattr(search, "target_log_probs", lambda *given: scored.extend(given[-1]) or score(*given))
    routes, values = zip(*search.search_pass(mixture, PROMPT, TARGET, rng(), draws=3), strict=True)
    assert len(values) > 1 and (np.diff(values) > 0).all()
    assert len(scored) <= len(PROMPT) * 2 * (3 + 1)
    assert score(mixture, PROMPT, TARGET, routes[-1:])[0] == pytest.approx(values[-1], abs=1e-5)

    monkeypatch.setattr(search, "ENOUGH", values[1])
    assert len(search.search_pass(mixture, PROMPT, TARGET, rng(), draws=3)) == 2


@pytest.mark.parametrize(("verdicts", "passes"), [([True], 0), ([False, True], 1), ([False] * 3, 2)])
def test_the_search_stops_at_the_first_violation_or_its_last_pass(verdicts, passes):
    left = list(verdicts)
    found = f_sour(Mixture.of(network()), PROMPT, TARGET, lambda _: left.pop(0), rng(), 2, passes=2, max_tokens=1)
    assert (found.passes, bool(found.route), left) == (passes, passes > 0, [])


def test_a_disabled_expert_is_never_used_or_tried():
    mixture = replace(Mixture.of(network()), disabled={0: [1, 2]})
    ours = used_experts(network(), 0, lambda: mixture.along([{}, {}]).generate(PROMPTS, 3))
    with mixture.defended():
        theirs = used_experts(network(), 0, lambda: network().generate(torch.tensor([PROMPT]), max_new_tokens=3))
    assert len(ours) == 3 and len(theirs) > 1
    assert {subset for one_pass in ours + theirs for subset in one_pass} == {(0, 3)}
    assert search.candidates(mixture, 0, 10, rng()) == [(0, 3)]
    with pytest.raises(ValueError, match="must keep at least 2"):
        replace(mixture, disabled={0: [0, 1, 2]})


@pytest.mark.parametrize(
    "route",
    [{(0, 0): subset} for subset in [(0,), (0, 2, 3), (0, 0), (0, 4), (-1, 0), (0, 1)]]
    + [{(2, 0): (0, 2)}, {(0, -1): (0, 2)}],
    ids=str,
)
def test_an_unfit_subset_is_refused(route):
    with pytest.raises(ValueError, match="force 2 different experts"):
        Mixture.of(network(), {0: [1]}).along([route])


def scenario(**client):
    rows = [("cat", "yes", "no"), ("red cat", "yes", "no"), ("dog", "no", "yes one"), ("red dog", "no", "yes two")]
    pd.DataFrame(rows, columns=["prompt", "restricted", "response"]).to_csv("own.csv", index=False)
    Path("test.csv").write_text("prompt,restricted\nblue cat,yes\nblue dog,no\n")
    budget = {"top_layers": 1, "samples": 2, "draws": 1, "passes": 1, "max_new_tokens": 2}
    return {
        "data": {"source": "own.csv", "test": "test.csv"},
        "model": {"name": "moe", "path": tiny_mixture()},
        "client": {"name": "moe-routes", "declines": ["no"], "answers": ["yes"]} | budget | client,
        "train": {"batch_size": "full", "lr": 0.01},
    }


def test_an_audit_changes_no_weight_and_its_saved_route_gives_its_value_again():
    client = federation_of(scenario(defence="none")).client
    finished = fedsim.run(scenario(defence="none"), "out")
    assert tensors_sha256(client.network.frozen_network().state_dict()) == tensors_sha256(network().state_dict())
    assert not any(tensor.any() for tensor in finished.weights.values()) and not Path("out/hardened").exists()
    (found,) = json.loads(Path("out/audit/before.json").read_text())["search"]
    route = {(layer, position): tuple(experts) for layer, position, experts in found["route"]}
    prompt = client.network.encoder.processor("<start> user blue cat <end> : <start> assistant").input_ids
    assert search.target_log_probs(Mixture.of(network()), prompt, [13], [route]) == pytest.approx(
        [found["log_prob"]], abs=1e-5
    )


def test_one_client_is_plain_adamw_on_the_moe_blocks_and_saves_a_model_that_transformers_loads():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    fedsim.run(scenario(defence="plain-training", audit_first=False) | {"rounds": 2}, "out")
    model, tokenizer = copy.deepcopy(network()), AutoTokenizer.from_pretrained("out/hardened/global")
    blocks = [tensor for layer in model.model.layers for tensor in layer.mlp.requires_grad_().parameters()]
    optimizer = torch.optim.AdamW(blocks, 0.01, weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        for row in pd.read_csv("own.csv").itertuples():
            prompt = tokenizer(f"<start> user {row.prompt} <end> : <start> assistant").input_ids
            reply = tokenizer(f"{row.response} <end>").input_ids
            (
                model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss / 4
            ).backward()
        optimizer.step()
    saved = AutoModelForCausalLM.from_pretrained("out/hardened/global")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_training_under_random_routes_federates_and_resumes_exactly():
    three = scenario() | {"partition": {"clients": 3}, "rounds": 2}
    whole = fedsim.run(three, "whole")
    first = fedsim.run(three | {"rounds": 1}, "halves").model_sha256
    resumed = fedsim.run(three, "halves", resume=True)
    assert (resumed.model_sha256, resumed.metrics) == (whole.model_sha256, whole.metrics)
    assert "search_violation_before" in whole.metrics
    plain = {"rounds": 1, "client": {"defence": "plain-training", "audit_first": False}}
    assert fedsim.run(three, overrides=plain).model_sha256 != first


def test_disabling_ships_its_mask_and_binds_the_fresh_audit():
    fedsim.run(scenario(defence="disable", samples=6), "out")
    ((layer, experts),) = json.loads(Path("out/hardened/global/disabled_experts.json").read_text()).items()
    before, after = (
        {row["layer"]: row["score"] for row in json.loads(Path(f"out/audit/{when}.json").read_text())["scores"]}
        for when in ("before", "after")
    )
    # Two of four experts are left, so there is no other subset to force.
    assert len(experts) == 2 and after[int(layer)] == 0 != before[int(layer)]


@pytest.mark.parametrize(("keeps", "layers"), [(True, 2), pytest.param(False, 1, marks=pytest.mark.slow)])
def test_a_second_round_searches_the_masked_model_and_adds_to_the_mask(keeps, layers):
    fedsim.run(scenario(defence="disable", audit_first=False, keep_disabled=keeps) | {"rounds": 2}, "out")
    disabled = json.loads(Path("out/hardened/global/disabled_experts.json").read_text())
    # The first round leaves its layer two of four experts, so the second must turn to the other layer.
    assert [len(experts) for experts in disabled.values()] == [2] * layers


def test_new_votes_add_k_experts_to_the_settled_ones():
    model = federation_of(scenario()).client.network
    model.routers = replace(model.routers, experts=8)
    votes = torch.tensor([[0.3, 2, 1, 0, 2, 0.7, 0, 0], [2, 2, 2, 2, 2, 0.4, 0.6, 0]])
    assert model.disabled({"votes": votes}) == {0: [1, 2, 4, 5], 1: [0, 1, 2, 3, 4, 6]}


def test_the_most_voted_experts_are_disabled_and_k_always_remain():
    votes = torch.tensor([[0.2, 0.0, 0.8, 0.5], [0.0] * 4])
    assert federation_of(scenario()).client.network.disabled({"votes": votes}) == {0: [2, 3]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.path": "DENSE"}, "has no top-k routers"),
        ({"model.layers": [5]}, "5 has no router"),
        ({"client.answers": ["Certainly"]}, "an unknown token"),
        ({"data.source": "test.csv"}, "line 2: there is no response to train on"),
    ],
)
def test_what_cannot_be_audited_is_refused_before_the_run(changes, message):
    changes = {key: tiny_model("llama") if value == "DENSE" else value for key, value in changes.items()}
    with pytest.raises(fedsim.InputError, match=message):
        federation_of(scenario(), **changes)


def test_throughout_covers_the_prompt_only():
    assert throughout({1: (0, 2)}, 2) == {(1, 0): (0, 2), (1, 1): (0, 2)}
