import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDClassifier
from torch import nn

import fedsim
from fedsim import Strategy, Wrapper
from fedsim.comparison.page import against_epsilon
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document
from fedsim.strategies import FedAvg
from fedsim.transforms import soundness

from support import build, compare, refusal, run

CLIENT, EXAMPLE = ({"level": level, "noise": 1.0, "accountant": "rdp"} for level in ("client", "example"))
SECURE = {"secure_sum": True}
Q_FEDAVG = "flwr.serverapp.strategy:QFedAvg"


class Choosy(FedAvg):
    def select(self, round):
        return round.clients[:2]


class Asking(FedAvg):
    queries = {"rows": lambda client, instruction, state, data: {}}  # noqa: RUF012


@pytest.mark.parametrize(
    ("privacy", "others", "reason"),
    [
        (SECURE, {"strategy": "median"}, "median reads each client's own 'weights', which secure aggregation hides"),
        (SECURE, {"strategy": "flwr.serverapp.strategy:FedAvg"}, "which secure aggregation hides"),
        (SECURE, {"strategy": "dsgd"}, "which secure aggregation hides"),
        (SECURE, {"strategy": "local"}, "send nothing to protect"),
        (SECURE, {"selection": "power-of-choice"}, "reads each client's own reply in a later step"),
        (SECURE, {"compression": "top-k"}, "nothing would be saved"),
        (SECURE, {"attack": "sign-flip"}, "alters single updates"),
        (SECURE, {"clients_per_round": 1}, "takes 2 to 1,000 clients, not 1"),
        (SECURE | CLIENT, {"clients_per_round": 3}, "depends on who was drawn"),
        (CLIENT, {"strategy": "krum"}, "noise on their sum does not hide them"),
        (CLIENT, {"strategy": "scaffold"}, "also reads 'control'"),
        (CLIENT, {"strategy": Choosy}, "chooses its own clients"),
        (CLIENT, {"strategy": {"name": Wrapper, "base": {"name": Choosy}}}, "chooses its own clients"),
        (CLIENT, {"strategy": Asking}, "asks the clients for more"),
        (CLIENT, {"quorum": 2}, "a cohort of any size"),
        (CLIENT, {"evaluate.patience": 2, "data.validation": 0.1}, "exact validation losses"),
        (EXAMPLE, {"strategy": "centralized"}, "gathers every client's rows"),
        (EXAMPLE, {"strategy": "qfedavg"}, "reads its rows outside training"),
        (EXAMPLE, {"strategy": {"name": Q_FEDAVG, "client_learning_rate": 0.1}}, "reads each client's training loss"),
        (EXAMPLE, {"strategy": Choosy}, "chooses its own clients"),
        (EXAMPLE, {"model": SGDClassifier, "train": None}, "an estimator fits itself"),
        ({"audit": True}, {"strategy": "local"}, "measures one global model"),
        ({"audit": True}, {"data.test": 0}, "needs 20 test rows"),
        ({"epsilon": 1}, {}, "privacy.epsilon: it needs privacy.level"),
        ({"level": "client"}, {}, "needs privacy.epsilon or privacy.noise"),
        ({"level": "client", "epsilon": 1e-6}, {}, "no noise lets the accountant"),
        ({"level": "client", "nois": 1}, {}, "Did you mean 'noise'?"),
        ({"threshold": 0.8}, {}, "it is for secure aggregation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsound_pair_is_refused_with_the_reason(privacy, others, reason):
    assert reason in refusal(**({"data": "wine", "privacy": privacy} | others))


@pytest.mark.parametrize("privacy", [CLIENT, EXAMPLE, SECURE], ids=str)
def test_a_strategy_that_reads_the_hidden_losses_is_told_so(privacy):
    class ByLoss(FedAvg):
        reads = "sum"

        def aggregate(self, updates):
            self.worst = max(loss or 0 for loss in updates.losses)

    with pytest.raises(fedsim.RunError, match=r"reads updates.losses, which privacy.\w+ hides"):
        run(data="wine", strategy=ByLoss, privacy=privacy)


def test_half_precision_is_refused_for_dp_sgd():
    class Half(nn.Linear):
        def forward(self, x):
            return super().forward(x.bfloat16()).float()

    assert "half precision" in refusal(data="wine", model=Half(13, 3).bfloat16(), privacy=EXAMPLE)


def test_an_error_names_the_users_own_strategy():
    class Broken(FedAvg):
        def instruct(self, round, client):
            return 1 / 0

    with pytest.raises(fedsim.RunError, match=r"Broken.instruct failed: ZeroDivisionError"):
        run(data="wine", strategy=Broken, privacy=SECURE)


def test_a_hook_or_a_key_that_nobody_has_thought_through_is_refused(monkeypatch):
    monkeypatch.setattr(Strategy, "shortcut", False, raising=False)
    build(privacy=CLIENT)
    assert "has its own `shortcut`" in refusal(strategy=type("New", (FedAvg,), {"shortcut": True}), privacy=CLIENT)
    monkeypatch.setattr(soundness, "_KEYS", set(soundness._KEYS) - {"evaluate"})
    assert "not known to hold under evaluate.every" in refusal(privacy=CLIENT, **{"evaluate.every": 5})


@pytest.mark.parametrize(
    "others", [{"strategy": "median", "compression": "top-k", "attack": "noise"}, {"strategy": "dsgd"}], ids=str
)
def test_whatever_follows_dp_sgd_is_allowed_and_spends_the_same(others):
    scenario = {"data": "wine", "rounds": 1, "privacy": EXAMPLE}
    assert run(**scenario, **others).metrics["epsilon"] == run(**scenario).metrics["epsilon"]


def test_flowers_fedavg_under_dp_sgd_gives_the_model_and_the_epsilon_of_ours():
    scenario = {"data": "wine", "rounds": 2, "privacy": EXAMPLE}
    theirs, ours = run(**scenario, strategy="flwr.serverapp.strategy:FedAvg"), run(**scenario)
    torch.testing.assert_close((theirs.weights, theirs.metrics["epsilon"]), (ours.weights, ours.metrics["epsilon"]))


def test_the_audit_sees_a_model_that_memorises_and_stays_under_the_bound_with_noise():
    rng = np.random.default_rng(0)
    np.savez("random.npz", x=rng.normal(size=(400, 300)), y=rng.integers(2, size=400))
    scenario = {"data": {"source": "random.npz", "test": 0.5}, "train": {"lr": 1, "batch_size": "full"}, "rounds": 5}
    plain = run(**scenario, privacy={"audit": True}).metrics
    assert plain["membership_advantage"] - plain["membership_margin"] > 0.3
    assert "membership_bound" not in plain
    noised = run(**scenario, privacy={"level": "example", "epsilon": 0.5, "audit": True}).metrics
    assert noised["membership_advantage"] < noised["membership_bound"] == pytest.approx(np.tanh(0.25), abs=1e-3)


def test_a_comparison_plots_its_figure_against_epsilon():
    arms = {"plain": {}} | {f"noise {noise}": {"privacy": CLIENT | {"noise": noise}} for noise in (2, 8)}
    done = compare(arms, seeds=(0,), workers=1)
    (section,) = against_epsilon(done._analysis)
    private = done.cells.dropna(subset="epsilon").sort_values("epsilon")
    curve, level = section.figures[0].draw.keywords["curves"].values()
    assert (list(curve.x), list(curve.y)) == (list(private["epsilon"]), list(private["accuracy"]))
    assert list(level.y) == [done.cells["accuracy"][0]] * 2


def test_a_resolved_scenario_repeats_the_run():
    first = run(privacy={"level": "client", "epsilon": 50}, attack="backdoor", compression="quantize", rounds=1, seed=0)
    assert fedsim.run(first.path / "scenario.yaml").model_sha256 == first.model_sha256
    other = build_federation(read_document(first.path / "scenario.yaml", ["compression=top-k"]))
    assert (other.settings.compression.bits, other.settings.compression.share) == (None, 0.05)
