import pytest
import torch

from support import clients_csv, run, sites

EXACT = {"runtime": {"precision": "float64"}, "train": {"batch_size": "full"}}


def test_centralized_takes_full_batch_steps_on_all_the_rows():
    # One full-batch step at each client, weighted by rows, is one such step on the pooled rows.
    scenario = sites(3, 9, 20) | EXACT
    pooled = run(**scenario, strategy="centralized", clients_per_round=1)
    torch.testing.assert_close(pooled.weights, run(**scenario).weights, rtol=0, atol=1e-12)
    assert [row["train_rows"] for row in clients_csv(pooled)] == ["3", "9", "20"]
    assert set(pooled.history[["bytes_up", "bytes_down"]].stack()) == {0}


def test_centralized_does_not_depend_on_the_partition():
    hashes = {run(strategy="centralized", partition=name).model_sha256 for name in ("iid", "dirichlet")}
    assert len(hashes) == 1


def test_local_is_each_clients_own_training():
    # With one client there is nobody to learn from, so the two agree.
    alone, federated = (run(**EXACT, strategy=name, partition={"clients": 1}) for name in ("local", "fedavg"))
    assert alone.history["loss"].tolist() == pytest.approx(federated.history["loss"].tolist(), abs=1e-12)
    assert (alone.global_sha256, alone.model, (alone.path / "model.safetensors").exists()) == (None, None, False)
    assert set(alone.history[["bytes_up", "bytes_down"]].stack()) == {0}


def test_local_clients_learn_nothing_from_each_other():
    def losses(owner_of_the_rest):
        def owners(labels):
            return [0 if label < 3 else 1 if label < 6 else owner_of_the_rest for label in labels]

        return run(**EXACT, strategy="local", partition=owners).clients["loss"].tolist()

    together, apart = losses(1), losses(2)
    assert together[0] == pytest.approx(apart[0], abs=1e-12)
    assert together[1] != pytest.approx(apart[1], abs=0.01)
