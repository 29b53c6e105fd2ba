"""SARL's simulator, shield and networks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.clients.optimization.sarl import (
    Agent,
    Airspace,
    Flights,
    Learner,
    Learning,
    Outcome,
    RelationalGraph,
    Shielded,
    crossing,
    fly,
    ring,
    scripted,
)
from fedsim.clients.optimization.sarl.flying import pooled, returning
from fedsim.clients.optimization.sarl.shield import closest_approach, shield
from fedsim.clients.optimization.sarl.traffic import direction

KM = 250 * 1.852 / 600  # in a step
HOLD = np.zeros((2, 3))


def head_on(km, aside=0, altitude=20_300):
    return Flights.between([[0, -km / 2], [aside, km / 2]], [[0, 60], [aside, -60]], altitude)


def encounters(count):
    """Pairs on one level, each 40 km from where their routes cross."""
    bearings = np.column_stack([np.zeros(count), np.radians(np.linspace(30, 330, count))])
    levels = 20_000 + 300 * (np.arange(count) % 4)[:, None]
    return Flights.between(40 * direction(bearings), -40 * direction(bearings), levels)


def agent(seed=0, **options):
    torch.manual_seed(seed)
    return Agent(8, **options)


def test_an_observation_by_hand():
    # One flies east from (-30, 0). Another is 30 km ahead of it and 40 km to its right, one level up, flying north.
    flights = Flights.between([[-30, 0], [0, -40], [40, 40]], [[20, 0], [0, 10], [40, 0]], [20_300, 20_600, 20_300])
    own, neighbours, mask = Airspace(flights).seen
    assert own[0] == pytest.approx([-0.6, 0, 0, -0.4, 1, 0, -0.6, 0, 0.4, 0, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0], abs=1e-6)
    wanted = [0, -0.8, 0, 0.2, 0, 1, 0, -1, 30 / 33.3, 40 / 33.3, 0.6, -0.8, 0, 0, 0]
    assert neighbours[0, 0] == pytest.approx(wanted, abs=1e-6)
    assert mask.sum(axis=1).tolist() == [1, 1, 0]
    assert not neighbours[~mask].any()


def test_a_step_and_its_reward_by_hand():
    sky = Airspace(Flights.between([[0, 0]], [[0, 80]]))
    step = sky.step([[1, 1, 1]])
    covered, turn = 254.5 * 1.852 / 600, np.radians(5)
    right, ahead = covered * np.sin(turn), covered * np.cos(turn)
    assert (*sky.position[0], sky.altitude[0]) == pytest.approx([right, ahead, 20_600])
    astray = (turn + np.arctan(5 * right)) / np.pi
    assert step.reward[0] == pytest.approx(ahead - right - 0.1 * right**2 - 300 / 100 - 0.5 - astray)


def test_each_way_that_a_flight_ends():
    alone = Flights.between([[0, 0]], [[0, 40]])
    arrived = fly(scripted, alone, tracks=True)
    steps = int(35 / KM) + 1
    assert (arrived.outcome[0], len(arrived.tracks)) == (Outcome.SUCCESS, steps + 1)
    assert arrived.reward[0] == pytest.approx((steps - 1) * KM + 200)
    assert fly(lambda seen: [[0, 0, 0.2]], alone).outcome[0] == Outcome.OUT_OF_BOUNDS
    circling = fly(lambda seen: [[-1, 1, 1]], alone, tracks=True)
    assert (circling.outcome[0], len(circling.tracks)) == (Outcome.UNFINISHED, 201)
    assert circling.tracks[-1, 4:6].tolist() == [21_000, 200]
    assert Airspace(head_on(3)).step(HOLD).reward.tolist() == [-500, -500]
    assert fly(scripted, head_on(10, altitude=[20_300, 20_600])).figures()["success"] == 1
    assert fly(scripted, head_on(10, altitude=[20_301, 20_600])).figures()["collision"] == 1


def test_a_flight_is_not_there_before_it_leaves():
    late = replace(head_on(10), departure=np.array([[0, 1000]]))
    book = fly(scripted, late, tracks=True)
    assert book.figures()["success"] == 1
    assert book.tracks[book.tracks[:, 0] == 1][:2, 1].tolist() == [6000, 6006]


def test_episodes_side_by_side_fly_as_each_does_alone():
    rng = np.random.default_rng(0)
    parts = [ring(rng, 7), crossing(rng, 4), ring(rng, 1)]
    books, together = (
        [fly(scripted, part, "standard") for part in parts],
        fly(scripted, Flights.joined(parts), "standard"),
    )
    assert together.reward == pytest.approx(np.concatenate([book.reward for book in books]))
    assert pooled([book.figures() for book in books]) == pytest.approx(together.figures())


def test_closest_approach_by_hand():
    time, miss = closest_approach(np.array([3.0, 40.0]), np.array([0, -2 * KM / 6]))
    assert (time, miss) == pytest.approx((155.5, 3), abs=0.01)


@pytest.mark.parametrize(
    ("flights", "wanted", "fires"),
    [
        (head_on(40), [[0.5, 0, 0], [0, 1, 0]], False),
        (head_on(20), [[0, -1, 0], [0, 1, 0]], True),
        (head_on(20, aside=3), [[-0.2, 0, 1], [-0.2, 1, 1]], True),
        (head_on(6, aside=3), [[0, -1, 0], [0, 1, 0]], True),
        (head_on(20, aside=5.1), [[0.5, 0, 0], [0, 1, 0]], False),
        (head_on(20, altitude=20_000), [[0, 0, 0], [0, 1, 0]], True),
        (head_on(20, altitude=[20_600, 20_900]), [[0.5, 0, 0], [0, 0, 0]], False),
    ],
    ids=["far", "head-on", "aside", "soon", "clear", "floor", "ceiling"],
)
def test_the_shield_by_hand(flights, wanted, fires):
    verdict = shield(Airspace(flights).seen, np.array([[0.5, 0, 0], [0, 1, 0]]))
    assert (verdict.actions.tolist(), verdict.overruled.tolist()) == (wanted, [fires] * 2)


@pytest.mark.parametrize(
    ("pilot", "shielding", "collisions"),
    [(scripted, "none", 1), (scripted, "standard", 0), (returning, "standard", 1), (returning, "strict", 0)],
)
def test_two_pilots_at_a_crossing(pilot, shielding, collisions):
    assert fly(pilot, encounters(500), shielding).figures()["collision"] == collisions


def test_the_shield_wraps_a_policy_as_it_does_the_airspace():
    flights = encounters(4)
    wrapped, inside = fly(Shielded(scripted), flights, tracks=True), fly(scripted, flights, "standard", tracks=True)
    assert (wrapped.tracks[:, :-1] == inside.tracks[:, :-1]).all()


@pytest.mark.parametrize("aircraft", [4, 8])
def test_the_shield_adds_to_the_success_rate(aircraft):
    flights = ring(np.random.default_rng(0), aircraft, 100)
    bare, shielded = (fly(scripted, flights, each).figures()["success"] for each in ("none", "standard"))
    assert shielded >= bare + 0.15


@settings(max_examples=10)
@given(st.integers(0, 50), st.integers(0, 5))
@torch.no_grad()
def test_the_graph_is_its_formula_for_any_neighbours_in_any_order(count, masked):
    torch.manual_seed(count)
    graph, own, real = RelationalGraph(8), torch.randn(2, 20), torch.randn(2, count, 15)
    embedded = graph.neighbour(real)
    pairs = torch.cat([graph.own(own)[:, None].expand(-1, count, -1), embedded], dim=-1)
    attention = graph.score(torch.nn.functional.leaky_relu(graph.pair(pairs), 0.2)).softmax(dim=1)
    wanted = torch.cat([own, (attention * embedded).sum(dim=1)], dim=1)

    order = torch.stack([torch.randperm(count + masked) for _ in own])
    padded = torch.cat([real, 9 * torch.randn(2, masked, 15)], dim=1)[torch.arange(2)[:, None], order]
    torch.testing.assert_close(graph(own, padded, order < count), wanted, rtol=0, atol=1e-6)


def test_an_action_is_at_most_one_instruction():
    rng = np.random.default_rng(0)
    seen, model = Airspace(ring(rng, 8, 40)).seen, agent()
    for actions in model.actor.act(seen), model.actor.act(seen, rng):
        assert np.count_nonzero(actions, axis=1).max() <= 1
        assert set(actions[:, 1]) <= {-1, 0, 1}
    assert (actions != 0).any(axis=0).all() and not actions.any(axis=1).all()  # each expert, and hold, is tried
    assert agent(experts=False).actor.act(seen).all()
    flat = torch.from_numpy(np.hstack([seen.own, seen.neighbours.reshape(len(seen.own), -1)]))
    assert model(flat).detach().numpy() == pytest.approx(model.actor.act(seen))


def test_the_buffer_has_the_unshielded_action_and_the_penalty_on_its_own_step():
    learner = Learner(agent())
    learner.agent.actor.act = lambda seen, *exploring: np.zeros((len(seen.own), 3))
    learner.collect(head_on(32), np.random.default_rng(0))
    # At 32 km they are 124 s apart, and after one step 118 s. The shield then moves each by 300 ft, which costs 3.
    assert not learner.replay["action"].any()
    assert learner.replay["reward"][:6:2].tolist() == pytest.approx([KM, KM - 3 - 5, KM - 3], abs=1e-5)
    assert learner.replay["next_own"][:4:2, 3].tolist() == pytest.approx([-0.4, -1])
    assert learner.replay["goes_on"].logical_not().sum() == 2


@pytest.mark.parametrize("parts", [{}, {"graph": False}, {"experts": False}], ids=str)
def test_an_update_moves_the_targets_by_their_rate_and_the_buffer_keeps_the_latest(parts):
    learner, rng = (
        Learner(agent(**parts), Learning(batch_size=16, buffer=30, target_rate=0.25)),
        np.random.default_rng(0),
    )
    assert learner.collect(head_on(32), rng) > 30 == len(learner.replay["reward"])
    before = {name: tensor.clone() for name, tensor in learner.agent.state_dict().items()}
    learner.update(rng)
    for name, tensor in (after := learner.agent.state_dict()).items():
        if name.startswith("target_"):
            torch.testing.assert_close(tensor, 0.75 * before[name] + 0.25 * after[name.removeprefix("target_")])
    # Adam's first step is its rate.
    for name, rate in {"actor.heads.bias": 1e-4, "critic.trunk.8.bias": 1e-3}.items():
        assert (after[name] - before[name]).abs().max() == pytest.approx(rate, rel=0.05)


def test_a_bad_action_is_refused():
    with pytest.raises(ValueError, match="3 finite numbers for each of the 2 aircraft"):
        Airspace(head_on(20)).step(HOLD + np.nan)


@pytest.mark.filterwarnings("ignore:.*Box observation space")
def test_the_gymnasium_environment_passes_the_checker_and_flies_like_the_airspace():
    gymnasium = pytest.importorskip("gymnasium")
    from gymnasium.utils.env_checker import check_env

    from fedsim.clients.optimization.sarl.environment import as_observation

    check_env(gymnasium.make("fedsim/Airspace-v0", aircraft=3).unwrapped)
    flights = crossing(np.random.default_rng(1), 4)
    environment = gymnasium.make("fedsim/Airspace-v0", traffic=flights, shield="standard")
    (seen, _), total, is_over = environment.reset(seed=0), 0, False
    while not is_over:
        seen, reward, is_over, _, info = environment.step(scripted(as_observation(seen)))
        total += reward
    book = fly(scripted, flights, "standard")
    assert (total, *info["outcomes"]) == pytest.approx([book.reward.sum(), *book.outcome])
