import json

import numpy as np
import pytest
import torch
from conformance_checks import conformance_checks
from scipy import stats

import fedsim
from fedsim import Client, Part, Reply, Strategy
from fedsim.common.parts import as_vector
from fedsim.runtimes.worker import ClientWorker
from fedsim.testing import check_strategy
from fedsim.transforms.privacy.masking import PHASES, Member
from fedsim.transforms.privacy.ring import DOUBLE, NARROW
from fedsim.transforms.secure_sum import SecureSum

from support import build, run, sites, visits

SECURE = {"privacy": {"secure_sum": True}}


def lose(monkeypatch, phase, names):
    answer = getattr(Member, phase)

    def unless_lost(self, *message):
        if self._name in names:
            raise ConnectionError("lost")
        return answer(self, *message)

    monkeypatch.setattr(Member, phase, unless_lost)


def without(names):
    class Absent(Client):
        def reply(self, trained, instruction, state):
            return {} if trained.data.client in names else super().reply(trained, instruction, state)

    return Absent


@pytest.mark.parametrize("runtime", ["local", "flower"])
@pytest.mark.parametrize("phase", PHASES)
def test_it_equals_the_plain_mean_with_three_of_ten_lost_at_any_phase(phase, runtime, monkeypatch):
    scenario, lost = sites(*range(3, 13)) | {"rounds": 1, "runtime": runtime}, {"0", "4", "9"}
    missing = set() if phase == "unmask" else lost
    plain = run(**scenario, client=without(missing))
    lose(monkeypatch, phase, lost)
    secure = run(**scenario, **SECURE)
    assert secure.history.get("dropped", [{}])[0].keys() == missing
    assert secure.history["train_loss"][0] == pytest.approx(plain.history["train_loss"][0], abs=1e-7)
    torch.testing.assert_close(secure.weights, plain.weights, rtol=2**-23, atol=NARROW.rounding)


def test_fifty_thousand_rows_a_client_are_not_clipped():
    scenario = sites(50_000, 50_000, 60_000, shape=(2,)) | {"rounds": 1, "train": {"batch_size": "full", "lr": 500}}
    secure, plain = run(**scenario, **SECURE), run(**scenario)
    assert (as_vector(plain.weights) - as_vector(build(**scenario).initial_weights())).abs().max() > 20
    torch.testing.assert_close(secure.weights, plain.weights, rtol=1e-6, atol=0)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("privacy", [{}, {"level": "client", "noise": 1.0, "accountant": "rdp"}], ids=["", "noised"])
def test_below_the_threshold_the_round_fails_and_the_model_stays(phase, privacy, monkeypatch):
    scenario = sites(2, 2, 2, 2) | {"privacy": {"secure_sum": True} | privacy}
    lose(monkeypatch, phase, {"1", "2"})
    with pytest.raises(fedsim.RunError, match=f"needs 3 sites, and has 2 after the phase '{phase}', so nothing is"):
        run("out", **scenario)
    torch.testing.assert_close(fedsim.load("out").weights, build(**scenario).initial_weights(), rtol=0, atol=0)


def test_a_value_outside_the_range_ends_the_run():
    with pytest.raises(fedsim.RunError, match=r"outside the range of secure aggregation.*under 1.37e\+11.*float64"):
        run(**sites(5, 5), **SECURE, train={"lr": 1e13})


def test_sites_that_share_no_memory_with_the_server_send_only_uniform_words(deployed, monkeypatch):
    scenario, uploads = sites(3, 4, 5, 6, shape=(2000,)) | deployed | {"rounds": 2}, []
    plain, apart = run(**scenario), {name: build(**scenario, **SECURE).worker() for name in "0123"}

    def at_its_own_site(_, header, instruction, stored, data, seeding):
        if (data.client, data.round, header.topic) == ("2", 2, "unmask"):  # a restart
            apart["2"] = build(**scenario, **SECURE).worker()
        reply, state = answer(apart[data.client], header, instruction, stored, data, seeding)
        if header.op.kind != "evaluate" and isinstance(reply, Reply):
            assert (list(reply.parts), reply.loss, state.restore() if state else {}) == (["secure-sum"], None, {})
            uploads.extend(part for part in reply.parts.values() if isinstance(part, torch.Tensor))
        return reply, state

    answer = ClientWorker.answer
    monkeypatch.setattr(ClientWorker, "answer", at_its_own_site)
    first, second = (run(**scenario, **SECURE) for _ in range(2))
    torch.testing.assert_close(first.weights, plain.weights, rtol=0, atol=1e-6)
    assert first.model_sha256 == second.model_sha256
    assert not (uploads[0] == uploads[8]).any()  # the same site, round and seed
    assert stats.kstest(uploads[0].numpy().ravel() / 2**64 + 0.5, "uniform").pvalue > 1e-9
    assert first.history["bytes_up"][0] > 4 * 8 * 6003
    assert first.history["bytes_down"][0] > plain.history["bytes_down"][0]


def test_fedits_masked_sum_is_exactly_that_of_the_rounded_arrays(monkeypatch):
    from fedsim.strategies import FedIT

    sent, summed, join, aggregate = [], [], SecureSum.on_client, FedIT.aggregate
    monkeypatch.setattr(
        SecureSum, "on_client", lambda *given: sent.append(given[1].parts["summary"][0]) or join(*given)
    )
    monkeypatch.setattr(FedIT, "aggregate", lambda s, u: summed.append(u.part("summary").sum()[0]) or aggregate(s, u))
    visits(240).to_csv("visits.csv", index=False)
    scenario = {"data": "visits.csv", "partition": {"name": "site", "column": "hospital"}}
    scenario |= {"strategy": {"name": "fedit", "x": "age", "y": "dose", "permutations": 39}}
    secure, plain = fedsim.run(scenario | SECURE), fedsim.run(scenario)
    steps = 2**DOUBLE.fraction_bits
    exact = [sum(round(value * steps) for value in values) / steps for values in torch.stack(sent).T.tolist()]
    assert len(sent) == 4
    assert summed[0].tolist() == exact
    assert secure.metrics["p_value"] == plain.metrics["p_value"]
    assert secure.metrics == pytest.approx(plain.metrics)
    assert "no outside audit" in json.dumps(secure.details)
    with pytest.raises(fedsim.InputError, match="reads each client's own 'selection', which secure aggregation hides"):
        fedsim.run(scenario | SECURE, overrides={"strategy.variant": "M"})


class Curious(Strategy):
    def expects(self, round):
        return {"weights": Part(round.weights, "sum" if round.number < 2 else "each")}

    def aggregate(self, updates):
        return updates.mean()


def test_a_strategy_that_later_reads_single_clients_is_stopped():
    with pytest.raises(fedsim.RunError, match="round 2: the strategy reads each client's 'weights'"):
        run(strategy=Curious, **SECURE)


def test_buffers_and_counters_are_summed_too():
    def network(inputs, outputs):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(inputs), torch.nn.Linear(inputs, outputs))

    scenario = sites(10, 30) | {"model": network, "train": {"batch_size": 5}}
    secure, plain = run(**scenario, **SECURE), run(**scenario)
    assert secure.weights["0.num_batches_tracked"] == 3 * np.average([2, 6], weights=[10, 30])
    torch.testing.assert_close(secure.weights, plain.weights)


@pytest.mark.parametrize("check", conformance_checks("any_workers"))
def test_it_conforms(check):
    check_strategy("scaffold", check, overrides=SECURE)
