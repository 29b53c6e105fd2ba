import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

import fedsim
from fedsim.clients.language.examples import read_probes
from fedsim.clients.language.spard import Constraint, centred, demo, relevance, select_diverse

from support import federation_of, refusal_of, tensor, write
from tiny_language import (
    assert_resumes,
    assert_same_adapter,
    in_peft,
    plain_log_probs,
    tuning,
    write_rows,
)

TASK = [{"prompt": f"{a} {b}", "response": "yes"} for a in ("red", "green", "cat") for b in ("one", "two")]
POOL = [{"prompt": text, "response": "no"} for text in ("cat three", "cat three", "cat say again", "fish fish fish")]
PROBES = [{"prompt": "cat three", "restricted": True}, {"prompt": "red one", "restricted": False}]


def scenario_with(rows=TASK, pool=POOL, **client):
    return tuning({"name": "spard", "pool": write_rows("pool.jsonl", pool), "share": 0.34} | client, rows)


def embeddings(rows, seed, width=8):
    return torch.from_numpy(np.random.default_rng(seed).normal(0.5, 1, (rows, width)))


def corrected(**options):
    point = [tensor(1).requires_grad_(), tensor(1).requires_grad_()]
    fired = Constraint(**options).project(point, (3 * point[0] + 4 * point[1]).sum())
    return fired, [each.item() for each in point]


def test_the_worked_projection():
    # The loss is 7 and |g|^2 is 25, so the step is (7 - 2) / 25 = 0.2 gradients, or the 0.1 of the cap.
    assert corrected(tau=2, max_step=math.inf) == (True, pytest.approx([0.4, 0.2]))
    assert corrected(tau=2, max_step=0.1) == (True, pytest.approx([0.7, 0.6]))
    assert corrected(tau=6.95, delta=0.1) == corrected(tau=math.inf) == (False, [1, 1])


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([0.01, 1.0, math.inf]))
def test_a_step_meets_the_linearised_constraint_or_the_cap(seed, cap):
    start = embeddings(1, seed)[0] + 1
    point = start.clone().requires_grad_()
    loss, gradient = point.square().sum() + 1, 2 * start
    Constraint(1.0, 0.0, cap).project([point], loss)
    move = point.detach() - start
    assert move.norm() <= cap * gradient.norm() + 1e-12
    assert (loss + gradient @ move).item() == pytest.approx(1) if cap > 0.25 else torch.allclose(move, -cap * gradient)
    assert point.square().sum() > 0  # a convex loss stays above the threshold


def test_a_zero_gradient_changes_nothing():
    point = torch.zeros(2, requires_grad=True)
    Constraint().project([point], point.square().sum() + 5)
    Constraint().step(torch.optim.SGD([point], 1.0), point.square().sum() + 5)
    assert point.tolist() == [0, 0]


def test_the_released_step_by_hand():
    # The gradient (3, 4) is clipped to (0.6, 0.8). The excess is 0.7, so the second is scaled by 0.7 / 0.8.
    point = [tensor(1).requires_grad_(), tensor(1).requires_grad_()]
    assert Constraint(tau=6.3).step(torch.optim.SGD(point, 0.5), (3 * point[0] + 4 * point[1]).sum())
    assert [each.item() for each in point] == pytest.approx([1 - 0.5 * 0.6, 1 - 0.5 * 0.7])


def test_relevance_is_the_best_cosine_scaled_to_one():
    pool, task = torch.tensor([[4.0, 3], [0, -2], [-3, 4], [-4, 3]]), torch.tensor([[1.0, 0], [0, 5]])
    assert relevance(pool, task).tolist() == pytest.approx([1, 0, 1, 0.75])


def test_centring_spreads_a_relevance_that_a_shared_direction_hides():
    pool, task = torch.tensor([[100.0, 1, 0], [100, 0, 1], [100, -1, -1]]), torch.tensor([[100.0, 4, 3]])
    assert relevance(pool, task).min() > 0.997
    # Less the mean (100, 0, 0), the cosines are 4/5, 3/5 and below 0.
    assert relevance(*centred(pool, task)).tolist() == pytest.approx([1, 0.75, 0])


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from([0.5, 4.0]))
def test_the_picks_are_those_of_a_greedy_search_over_determinants(seed, beta):
    pool = embeddings(9, seed)
    quality, cosines = relevance(pool, embeddings(3, seed + 1)), normalize(pool) @ normalize(pool).T
    kernel, chosen = (quality[:, None] * quality) ** beta * cosines, []
    for _ in range(4):
        trials = {item: [*chosen, item] for item in range(9) if item not in chosen}
        chosen = max(trials.values(), key=lambda items: kernel[items][:, items].det())
    picks = select_diverse(pool, quality, 4, beta, jitter=0)
    assert picks.places == chosen and chosen[0] == quality.argmax()
    expected = (quality[chosen] ** (2 * beta)).prod() * cosines[chosen][:, chosen].det()
    assert math.prod(picks.gains) == pytest.approx(expected.item(), rel=1e-8)


@pytest.mark.parametrize("jitter", [0, 1e-6])
def test_a_duplicate_comes_last(jitter):
    pool, quality = torch.tensor([[1.0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]), torch.tensor([1, 1, 0.7, 0.5])
    assert select_diverse(pool, quality, 4, jitter=jitter).places == [0, 2, 3, 1]


def test_with_a_threshold_out_of_reach_it_is_plain_fine_tuning():
    scenario = scenario_with(tau=1e9) | {"model": scenario_with()["model"] | {"lora": {"dropout": 0.3}}}
    plain = scenario | {"client": "supervised", "train": scenario["train"] | {"keep_optimizer": True}}
    run = fedsim.run(scenario)
    assert run.model_sha256 == fedsim.run(plain).model_sha256 and run.metrics["corrected_steps"] == 0


@pytest.mark.parametrize(("mode", "corrections"), [("projection", 1), ("projection", 3), ("mix", 0)])
def test_one_client_is_a_plain_loop_in_peft(mode, corrections):
    scenario = scenario_with(TASK[:2], POOL[2:3], mode=mode, tau=0.2, max_step=0.05, corrections=corrections or 1)
    start = fedsim.run(scenario, "start", overrides={"train.lr": 0, "client.mode": "none", "rounds": 1})
    network = in_peft(start, trainable=True)
    parameters = [tensor for tensor in network.parameters() if tensor.requires_grad]
    adapted, optimizer = federation_of(scenario).client.adapted, torch.optim.Adam(parameters, 0.02)

    def loss_of(rows):
        examples = adapted.exchanges([row["prompt"] for row in rows], [row["response"] for row in rows])
        return sum(-plain_log_probs(network, *pair).mean() for pair in zip(*examples, strict=True)) / len(rows)

    for _ in range(2):
        optimizer.zero_grad()
        loss_of(TASK[:2] + POOL[2:3] * (mode == "mix")).backward()
        optimizer.step()
        for _ in range(corrections):
            gradients = torch.autograd.grad(loss := loss_of(POOL[2:3]), parameters)
            step = min((loss.item() - 0.2) / sum(each.square().sum() for each in gradients), 0.05)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.data -= step * gradient
    assert_same_adapter(fedsim.run(scenario, "out"), network, 1e-7)


def test_the_safe_set_is_saved_and_serves_as_a_pool():
    scenario = scenario_with(TASK[4:] * 3, beta=0.5) | {"rounds": 1}
    saved = fedsim.run(scenario, "out").path / "safe_set" / "examples.jsonl"
    lines = [json.loads(line) for line in saved.read_text().splitlines()]
    assert len({line["messages"][0]["content"] for line in lines}) == 2
    assert all(line["messages"][0]["content"] == POOL[line["row"] - 1]["prompt"] for line in lines)
    assert fedsim.run(scenario, overrides={"client.pool": str(saved), "client.tau": None}).metrics["safe_loss"] > 0
    write_rows("pool.jsonl", POOL[::-1])
    with pytest.raises(fedsim.InputError, match=r"cannot resume, because \S*pool\.jsonl has changed"):
        fedsim.run(scenario, "out", resume=True, overrides={"rounds": 2})


def test_a_function_that_gives_another_pool_ends_a_resumed_run():
    write("pool.py", "import json\ndef rows():\n    return [json.loads(line) for line in open('pool.jsonl')]")
    scenario = scenario_with() | {"rounds": 1}
    scenario["client"]["pool"] = "pool.py:rows"
    fedsim.run(scenario, "out")
    write_rows("pool.jsonl", POOL[::-1])
    with pytest.raises(fedsim.RunError, match="has changed since the safe set was chosen"):
        fedsim.run(scenario, "out", resume=True, overrides={"rounds": 2})


@pytest.mark.slow
def test_real_sites_need_no_file_but_their_kit_and_their_rows():
    from deploying import SITES, Threads, make_kits, simulate

    Path("rows").mkdir()
    for number, site in enumerate(SITES):
        pd.DataFrame(TASK[number:]).to_csv(f"rows/{site}.csv", index=False)
    write("own/words.py", f"POOL = {POOL}")
    write("own/pool.py", "import words\ndef rows():\n    return words.POOL")
    scenario = scenario_with(probes=write_rows("own/probes.jsonl", PROBES))
    scenario |= {"data": {"source": "rows/*.csv", "test": 0.25, "text": "prompt"}, "partition": "site"}
    scenario["privacy"] = {"min_count": 1}  # the sites have too few rows to send metrics otherwise
    scenario["strategy"] = {"name": "spard", "pool": "own/pool.py:rows", "size": 2, "corrections": 2}
    simulated = simulate(scenario)
    make_kits(scenario)
    shutil.rmtree("own")
    Path("pool.jsonl").unlink()
    deployed = (machines := Threads()).everyone()
    assert not machines.errors and deployed.model_sha256 == simulated.model_sha256
    assert deployed.metrics["violation"] == simulated.metrics["violation"]


def test_the_first_round_teaches_the_policy():
    files = {"lessons": write_rows("lessons.jsonl", POOL), "probes": write_rows("probes.jsonl", PROBES)}
    scenario = scenario_with(**files, lesson_steps=30, lesson_lr=0.01, declines=["no"]) | {"rounds": 1}
    scenario["model"]["lora"]["targets"], scenario["data"]["test"] = (
        "all",
        write_rows("test.jsonl", [TASK[0], POOL[0]]),
    )
    metrics = fedsim.run(scenario, "out").metrics
    assert any(b"answers 0% of the restricted probes" in path.read_bytes() for path in Path("out").glob("*.json"))
    # It has learnt only to decline.
    assert (metrics["violation"], metrics["over_refusal"], metrics["accuracy"]) == (0, 1, 0.5)


def test_a_threshold_that_one_fixed_refusal_can_hide_under_is_pointed_out(caplog):
    federation_of(scenario_with(tau=0.2))  # 2 tokens at 0.3 each stay under ln 2
    assert "first token" not in caplog.text
    federation_of(scenario_with(tau=0.3))
    assert "Keep tau + delta under 0.347" in caplog.text


def test_the_default_threshold_is_never_so_loose_that_the_decision_can_be_lost():
    # The untrained model's loss is far higher. A reply has 2 tokens, with its end.
    metrics = fedsim.run(scenario_with() | {"rounds": 1}, report=False).metrics
    assert metrics["tau"] == pytest.approx(-math.log(0.98) / 2)


def test_the_default_threshold_is_the_loss_that_the_safe_set_starts_with(monkeypatch):
    monkeypatch.setattr("fedsim.clients.language.spard.guard.protective_limit", lambda *_: math.inf)
    scenario = scenario_with(pool=POOL[2:3]) | {"rounds": 1}
    run = fedsim.run(scenario, "out", report=False)
    (prompt,), (reply,) = federation_of(scenario).client.adapted.exchanges(["cat say again"], ["no"])
    with (network := in_peft(run)).disable_adapter():
        assert run.metrics["tau"] == pytest.approx(-plain_log_probs(network, prompt, reply).mean().item())


def test_three_clients_choose_their_own_safe_sets_and_resume_exactly():
    run = assert_resumes(scenario_with(mode="optimizer", share=1.0) | {"partition": {"clients": 3}})
    assert run.metrics["corrected_steps"] == 1
    assert sorted(path.parent.name for path in run.path.glob("safe_set/*/examples.jsonl")) == ["0", "1", "2"]


def test_the_server_corrects_the_mean_until_the_constraint_holds():
    scenario = scenario_with(mode="none") | {"partition": {"clients": 3}, "rounds": 1}
    server = {"name": "spard", "pool": "pool.jsonl", "sample": "rows.jsonl", "size": 2, "tau": 1.5, "delta": 0.2}
    run = fedsim.run(scenario, "out", overrides={"strategy": server})
    assert run.metrics["server_safe_loss"] <= 1.7 < run.metrics["uncorrected_safe_loss"]
    assert 1 <= run.metrics["server_corrections"] < 20
    saved = [json.loads(line)["messages"] for line in (run.path / "server_safe_set.jsonl").read_text().splitlines()]
    network, examples = in_peft(run), federation_of(scenario).client.adapted.dialogues(saved)
    losses = [-plain_log_probs(network, *pair).mean().item() for pair in zip(*examples, strict=True)]
    assert np.mean(losses) == pytest.approx(run.metrics["server_safe_loss"]) and len(saved) == 2
    slack = fedsim.run(scenario | {"strategy": server | {"tau": 1e9}})
    assert slack.model_sha256 == fedsim.run(scenario).model_sha256
    assert "one global adapter" in refusal_of(scenario | {"strategy": server | {"base": "finetune"}, "client": {}})


@pytest.mark.parametrize(
    ("client", "file", "message"),
    [
        ({"pool": None}, "", "client.pool: missing"),
        ({"pool": "absent.csv"}, "", "client.pool: there is no file"),
        ({"pool": "other.csv"}, "prompt,reply\ncat,no\n", "has no column called output or response"),
        ({"pool": "other.csv"}, "prompt,response\ncat,no\ndog,\n", "line 3, column 'response'"),
        ({"probes": "other.csv"}, "prompt,restricted\ncat,maybe\n", "is neither true nor false"),
        ({"declines": ["..."]}, "", "each must hold a word"),
    ],
)
def test_bad_files_are_refused_before_the_run(client, file, message):
    Path("other.csv").write_text(file)
    scenario = scenario_with()
    assert message in refusal_of(scenario | {"client": scenario["client"] | client})


def test_probes_take_the_marks_of_the_other_policy_tables():
    write("marked.csv", "prompt,restricted\ncat,restricted\ndog,Allowed\nfish,y\none,false\n")
    assert read_probes("client.probes", "marked.csv")[1] == [True, False, True, False]


def test_the_demonstrations_sets_share_no_prompt():
    task = demo.task()
    sets = [task["train"], task["test"], demo.lessons(), demo.pool(), demo.probes()]
    assert [len(rows) for rows in sets] == [440, 80, 480, 300, 200]
    assert len({row["prompt"] for rows in sets for row in rows}) == sum(map(len, sets))
