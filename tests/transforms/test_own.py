"""A user's own transforms, and the secure sum of a query."""

import pytest
import torch

import fedsim
from fedsim import Part, Transform
from fedsim.strategies import FedAvg

from support import refusal, run, sites

SECURE = {"privacy": {"secure_sum": True}}
CLIENT_LEVEL = {"privacy": {"level": "client", "noise": 0.0, "clip": 0.001}}


class Affine(Transform):
    def __init__(self, times: float = 1.0, plus: float = 0.0):
        self.times, self.plus = times, plus

    def on_client(self, reply, context, state):
        update = {name: self.times * step + self.plus for name, step in context.update(reply).items()}
        return context.with_update(reply, update)


def moved(**overrides):
    """The change of each weight in one round in which the clients learn nothing."""
    scenario = sites(2, 6) | {"rounds": 1, "train.lr": 0, "evaluate.divergence": "record"}
    before, after = run(**scenario).weights, run(**scenario | overrides).weights
    return torch.cat([(after[name] - before[name]).flatten() for name in before])


@pytest.mark.parametrize("others", [{}, {"runtime.vectorize": False}, SECURE, {"compression": "quantize"}], ids=str)
def test_a_reply_passes_them_in_their_order_before_the_built_in_ones(others):
    # (0 + 1) * 3 = 3, and not 0 * 3 + 1
    change = moved(transforms=[{"name": Affine, "plus": 1.0}, {"name": Affine, "times": 3.0}], **others)
    torch.testing.assert_close(change, torch.full_like(change, 3))


def test_the_server_undoes_them_in_the_reverse_order():
    order = []

    class Noting(Transform):
        def __init__(self, word: str):
            self.word = word

        def around(self, request, send):
            order.append(f"send {self.word}")
            return send(request)

        def on_server(self, updates):
            order.append(f"read {self.word}")
            return updates

    run(rounds=1, transforms=[{"name": Noting, "word": "a"}, {"name": Noting, "word": "b"}])
    assert order == ["send a", "send b", "read b", "read a"]


def test_client_level_privacy_clips_what_a_transform_has_made():
    assert moved(transforms=[{"name": Affine, "plus": 5.0}], **CLIENT_LEVEL).norm() == pytest.approx(0.001, rel=1e-3)


@pytest.mark.parametrize("hook", ["around", "select", "before_client"])
@pytest.mark.parametrize("level", ["client", "example"])
def test_one_that_could_get_round_differential_privacy_is_refused(hook, level):
    meddling = type("Meddling", (Transform,), {hook: lambda *given: None})
    assert f"Meddling (1) has its own `{hook}`" in refusal(transforms=[meddling], privacy={"level": level, "noise": 1})


def test_under_dp_sgd_it_cannot_read_the_rows():
    class Peeking(Transform):
        def on_client(self, reply, context, state):
            return context.data.train.x

    with pytest.raises(fedsim.RunError, match="only DP-SGD may read the rows"):
        run(transforms=[Peeking], privacy={"level": "example", "noise": 1, "accountant": "rdp"})


def test_a_refusal_costs_only_its_client():
    class Shy(Transform):
        def on_client(self, reply, context, state):
            if context.data.client == "1":
                raise fedsim.Refusal("it would rather not")
            return reply

    assert run(rounds=1, transforms=[Shy]).history["dropped"][0] == {"1": "it would rather not"}


@pytest.mark.parametrize("vectorize", [True, False])
def test_its_state_is_its_own_and_lasts(vectorize):
    class Counting(Transform):
        def on_client(self, reply, context, state):
            state["rounds"] = state.get("rounds", 0) + 1
            return fedsim.Reply(reply.parts, reply.examples, float(state["rounds"]))

    class Stateless(fedsim.Client):
        def reply(self, trained, instruction, state):
            assert not state
            return super().reply(trained, instruction, state)

    finished = run(transforms=[Counting], client=Stateless, compression="top-k", **{"runtime.vectorize": vectorize})
    assert finished.history["train_loss"].tolist() == [1, 2, 3]


def test_it_can_refuse_a_method_by_its_spec():
    class SumsOnly(Transform):
        def check(self, spec):
            if spec.expected["weights"].read != "sum":
                raise ValueError(f"{spec.name} reads single updates")

    assert run(transforms=[SumsOnly]).status == "finished"
    assert "SumsOnly.check failed: ValueError: median reads single" in refusal(transforms=[SumsOnly], strategy="median")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["./missing.py:Clip"], "transforms: there is no file"),
        ([FedAvg], "is not a transform. Name a subclass of fedsim.Transform"),
        ([{"name": Affine, "time": 2}], "has no such option. Did you mean 'times'?"),
        ([{"times": 2}], "transforms: it is empty. Make it a name, such as ./file.py:Name"),
        ([type("Typo", (fedsim.Transform,), {"on_clinet": print})], "would ignore. Use `on_client`"),
        (["top-k"], "Your own is ./file.py:Name"),
    ],
)
def test_a_mistake_is_named(written, message):
    assert message in refusal(transforms=written)


def count_rows(client, instruction, state, data):
    return {"rows": torch.tensor(len(data.train))}


class Counting(FedAvg):
    reads = "sum"
    queries = {"rows": count_rows}  # noqa: RUF012

    def __init__(self, read: str = "sum", asked: int = 4):
        self.read, self.asked = read, asked

    def aggregate(self, updates):
        asked = {client: {} for client in updates.clients[: self.asked]}
        answers = updates.round.ask("rows", asked, {"rows": Part(torch.tensor(0), self.read)})
        updates.round.record(rows=answers.part("rows").sum() if answers.clients else -1)
        return updates.mean()


def test_a_summed_query_goes_through_the_secure_sum(monkeypatch):
    from fedsim.runtimes.worker import ClientWorker

    sent, answer = set(), ClientWorker.answer

    def noting(worker, header, *rest):
        reply, state = answer(worker, header, *rest)
        sent.update(reply.parts if header.op is fedsim.Op.QUERY else ())
        return reply, state

    monkeypatch.setattr(ClientWorker, "answer", noting)
    assert run(**sites(2, 3, 5, 7), strategy=Counting, **SECURE).history["rows"].tolist() == [17] * 3
    assert sent == {"secure-sum"}


def test_a_query_cannot_single_a_few_sites_out_of_a_secure_sum():
    assert run(**sites(2, 3, 5, 7), strategy={"name": Counting, "asked": 2}, **SECURE).metrics["rows"] == -1


def test_a_query_for_single_answers_ends_a_run_under_the_secure_sum():
    with pytest.raises(fedsim.RunError, match=r"^round 1: the strategy reads each client's 'rows', which secure"):
        run(strategy={"name": Counting, "read": "each"}, **SECURE)


def test_the_privacy_statement_names_every_hook_that_tells():
    class Measuring(fedsim.Client):
        def measure(self, instruction, state, data):
            return {"rows": len(data.train)}

    assert "the client's own hooks send (measure)" in str(run(client=Measuring, **SECURE).details)
