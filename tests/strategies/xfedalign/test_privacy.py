"""The explanations under a secure sum and under differential privacy."""

import numpy as np
import pandas as pd
import pytest

from fedsim.report.sections import conclusion
from fedsim.runtimes.worker import ClientWorker

from support import refusal, run

QUICK = {"name": "xfedalign", "steps": 10, "local_steps": 0}
WINE = {"data": "wine", "rounds": 2, "partition": {"clients": 3}}
SECURE = {"secure_sum": True}


def private(level):
    return {"level": level, "noise": 0.1, "accountant": "rdp"}


def global_table(finished):
    return pd.read_csv(finished.path / "attributions.csv").query("client == 'global'")


@pytest.fixture
def asked(monkeypatch):
    """The round, the topic and the site of every query."""
    queries, perform = [], ClientWorker._perform

    def noting(worker, header, instruction, state, data):
        if header.op == "query":
            queries.append((data.round, header.topic, data.client))
        return perform(worker, header, instruction, state, data)

    monkeypatch.setattr(ClientWorker, "_perform", noting)
    return queries


@pytest.mark.parametrize("strategy", [QUICK, pytest.param({"name": "local-xai"}, marks=pytest.mark.slow)])
def test_a_secure_sum_gives_the_mean_table_and_no_sites_own(strategy):
    hidden = run(**WINE, strategy=strategy, privacy=SECURE)
    plain = run(**WINE, strategy=strategy | ({"prior": "mean"} if strategy is QUICK else {}))
    pd.testing.assert_frame_equal(global_table(hidden), global_table(plain), atol=1e-4)
    assert hidden.metrics["table_gain"] == pytest.approx(plain.metrics["table_gain"], abs=1e-4)
    assert conclusion(hidden) == conclusion(plain)
    assert pd.read_csv(hidden.path / "own_attributions.csv").empty
    assert "agreement" not in hidden.clients


@pytest.mark.slow
def test_every_secure_sum_of_tables_is_over_the_same_sites(asked):
    run(data="wine", partition={"clients": 6}, clients_per_round=3, strategy=QUICK | {"measure": 4}, privacy=SECURE)
    sites = pd.DataFrame(asked).groupby([0, 1])[2].agg(frozenset)
    assert (len(sites), sites.nunique(), len(sites.iloc[0])) == (3 + 2, 1, 4)


@pytest.mark.parametrize("level", ["client", pytest.param("example", marks=pytest.mark.slow)])
def test_under_differential_privacy_no_site_is_asked(level, asked):
    finished = run(**WINE, strategy=QUICK, privacy=private(level), server={"name": "momentum"})
    assert not asked
    assert conclusion(finished).startswith("No test rows checked")
    # Made-up columns have a spread of 1, so a linear model's table is Norm(W), centred over the classes.
    (matrix,) = (tensor.numpy() for tensor in finished.weights.values() if tensor.ndim == 2)
    sizes, names = np.abs(matrix - matrix.mean(axis=0))[0], [column.name for column in finished.preparation.features]
    found = global_table(finished).head(13).set_index("feature")["importance"][names]
    np.testing.assert_allclose(found, sizes / sizes.sum(), rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["client", "example"])
def test_a_private_model_of_images_is_explained_on_the_servers_rows(level, asked):
    scenario = {"data": {"source": "digits", "server": 0.1}, "privacy": private(level)}
    finished, alone = run(**scenario, strategy="xfedalign"), run(**scenario)
    assert (finished.model_sha256, finished.metrics["epsilon"]) == (alone.model_sha256, alone.metrics["epsilon"])
    assert not asked
    assert finished.metrics["table_gain"] > finished.metrics["table_gain_margin"]


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        ({"privacy": SECURE, "strategy": "fedattr-agg"}, "reads each client's own reply"),
        ({"privacy": SECURE, "strategy": QUICK | {"measure": 1}}, "among a cohort of 3 sites, not 1"),
        ({"privacy": SECURE, "strategy": QUICK | {"poison_clients": 1}}, "alters single uploads"),
        ({"privacy": private("client"), "strategy": "local-xai"}, "asks the clients for more"),
        ({"privacy": private("client"), "strategy": QUICK, "data": "digits"}, "Give it rows in data.server"),
        ({"privacy": private("client"), "strategy": QUICK | {"epsilon": 1}}, "no site uploads a table"),
        ({"privacy": private("client"), "strategy": QUICK | {"base": "fedper"}, "model": "mlp"}, "stay at the sites"),
    ],
)
def test_what_is_unsound_is_refused_with_its_reason(scenario, reason):
    assert reason in refusal(**WINE | scenario)
