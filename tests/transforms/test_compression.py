import runpy

import numpy as np
import pytest
import torch
from conformance_checks import conformance_checks
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.testing import check_strategy
from fedsim.transforms.compression import Quantizer, TopK, compress

from support import ROOT, needs_data, refusal, run, sites, tensor


def test_top_k_sends_what_it_left_out_later():
    codec, rng = TopK(0.25, torch.float64), np.random.default_rng(0)
    first, left = compress(codec, {"w": tensor(1, -4, 3, 0)}, (), {}, rng)
    assert (codec.decode(first, 4).tolist(), left["w"].tolist()) == ([0, -4, 0, 0], [1, 0, 3, 0])
    # With the residual the update is (3, 1, 4, 0).
    second, left = compress(codec, {"w": tensor(2, 1, 1, 0)}, (), left, rng)
    assert (codec.decode(second, 4).tolist(), left["w"].tolist()) == ([0, 0, 4, 0], [3, 1, 0, 0])


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_quantisation_is_unbiased(bits):
    codec, rng, draws = Quantizer(bits, torch.float32), np.random.default_rng(0), 4000
    block = torch.from_numpy(rng.normal(size=256).astype(np.float32)).double()
    decoded = codec.decode(codec.encode(block.repeat(draws), rng), 256 * draws).view(draws, 256)
    # A draw between two levels has a standard deviation of at most half a step.
    step = (block.max() - block.min()) / (2**bits - 1)
    assert (decoded.mean(dim=0) - block).abs().max() < 4 * step / 2 / draws**0.5
    assert len(decoded.unique()) <= 2**bits


@settings(max_examples=30)
@given(st.integers(1, 16), st.integers(1, 700), st.sampled_from([0, 1e-20, 1, 1e20]))
def test_a_value_moves_by_at_most_a_step_and_the_payload_is_as_declared(bits, length, size):
    codec, rng = Quantizer(bits, torch.float64), np.random.default_rng(length)
    vector = torch.from_numpy(rng.uniform(-size, size, length))
    payload = codec.encode(vector, rng)
    assert (codec.decode(payload, length) - vector).abs().max() <= 2 * size / (2**bits - 1)
    assert [(t.shape, t.dtype) for t in payload.values()] == [(t.shape, t.dtype) for t in codec.blank(length).values()]


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_bytes_are_those_of_the_payload(runtime):
    # 4 clients and 650 weights. Each payload also has 8 bytes that identify its shapes.
    sent = [
        set(run(compression=block, runtime=runtime, rounds=1).history["bytes_up"])
        for block in ({"name": "top-k", "share": 0.1}, {"name": "quantize", "bits": 3})
    ]
    assert sent == [{4 * (65 * (2 + 4) + 8)}, {4 * (3 * 82 + 3 * 2 * 4 + 8)}]


def test_sending_everything_is_fedavg_with_buffers_too():
    def network(inputs, outputs):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(inputs), torch.nn.Linear(inputs, outputs))

    scenario = sites(10, 30) | {"model": network, "train": {"batch_size": 5}}
    plain = run(**scenario).weights
    torch.testing.assert_close(run(**scenario, compression={"share": 1}).weights, plain)
    torch.testing.assert_close(run(**scenario, compression="top-k").weights["0.running_var"], plain["0.running_var"])


def test_feedback_keeps_top_k_close_to_the_plain_run():
    scenario = {"rounds": 20, "evaluate.every": 0, "train": {"lr": 2, "batch_size": "full"}}
    plain, kept, lost = (
        run(**scenario, compression=block).metrics["loss"] for block in (None, {}, {"feedback": False})
    )
    assert kept - plain < (lost - plain) / 3


def test_an_unreadable_payload_costs_only_its_client(monkeypatch):
    encode, calls = TopK.encode, []

    def once_wrong(self, vector, rng):
        calls.append(payload := encode(self, vector, rng))
        return payload

    def spoil(codec, update, *rest):
        payload, left = compress(codec, update, *rest)
        return payload | {"indices": payload["indices"] + 9999 * (len(calls) == 1)}, left

    monkeypatch.setattr(TopK, "encode", once_wrong)
    monkeypatch.setattr("fedsim.transforms.compression.compress", spoil)
    (reason,) = run(compression="top-k", rounds=1).history["dropped"][0].values()
    assert reason == "its compressed update cannot be read: it names an index outside the model"


def test_an_option_of_the_other_codec_is_refused():
    assert "compression.bits: top-k has no such option" in refusal(compression={"name": "top-k", "bits": 4})


@pytest.mark.parametrize("check", conformance_checks("resumes", "batched_equals_plain"))
def test_it_conforms(check):
    check_strategy("scaffold", check, overrides={"compression": {"name": "top-k", "share": 0.3}})


def test_quantisation_draws_alike_on_every_runtime():
    check_strategy("fedavg", "flower_equals_local", overrides={"compression": "quantize"})


@needs_data("mnist")
@pytest.mark.slow
def test_top_k_sends_eight_times_less_and_ends_within_two_points_on_mnist():
    measure = runpy.run_path(str(ROOT / "benchmarks/compression.py"))["measure"]
    (plain, whole, _), (accuracy, sent, _) = (measure(block, 0, 100) for block in (None, {"share": 0.05}))
    assert whole >= 8 * sent
    assert accuracy > plain - 0.02
