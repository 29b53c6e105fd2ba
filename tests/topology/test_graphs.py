import math
from pathlib import Path

import networkx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsim
from fedsim.core.topology.schedule import Topology
from fedsim.scenario.schema import TopologySettings

from support import TINY, build, by_hospital, compare, federation_of, refusal, run, visits, write


def topology(name, count, seed=0, **options):
    return Topology(TopologySettings(name=name, **options), [str(node) for node in range(count)], seed)


def edges_of(mixing):
    return {frozenset(edge[:2]) for edge in mixing.edges()}


def pairs(*edges):
    return set(map(frozenset, edges))


@pytest.mark.parametrize(
    ("name", "count", "rate"),
    [
        ("complete", 7, 0),
        ("ring", 8, 1 / 3 + 2 / 3 * math.cos(math.pi / 4)),
        ("ring", 16, 1 / 3 + 2 / 3 * math.cos(math.pi / 8)),
        ("torus", 16, 0.6),
        ("star", 9, 1 - 1 / 9),
        ("ring", 2, 0),
        ("ring", 1, 0),
        ("random", 1, 0),
    ],
)
def test_the_spectral_gaps_of_the_named_graphs(name, count, rate):
    assert topology(name, count).graph(1).spectral_gap == pytest.approx(1 - rate, abs=1e-12)


def test_metropolis_weights_by_hand():
    # Node 1 has three neighbours, so its edges weigh 1/4. Nodes 2 and 3 have two each, so theirs weighs 1/3.
    graph = topology("edges", 4, edges=[[0, 1], [1, 2], [1, 3], [2, 3], [3, 2], [0, 0]]).graph(1)
    twelfths = [[9, 3, 0, 0], [3, 3, 3, 3], [0, 3, 5, 4], [0, 3, 4, 5]]
    np.testing.assert_allclose(12 * graph.matrix, twelfths)
    assert graph.among(["0", "2", "3"]).neighbours("2") == {"3": 1 / 2}


@given(
    st.sampled_from(["ring", "torus", "star", "complete", "random"]),
    st.sampled_from([4, 6, 9, 12, 20]),
    st.integers(0, 99),
    st.sampled_from([0.0, 0.5]),
    st.integers(1, 4),
)
def test_weights_are_doubly_stochastic_and_zero_off_the_graph(name, count, seed, link_loss, stride):
    graphs = topology(name, count, seed, link_loss=link_loss, redraw=1)
    whole = graphs.graph(3)
    mixing = graphs.mixing(3, whole.nodes[::stride])
    matrix = mixing.matrix
    assert networkx.is_connected(networkx.from_numpy_array(whole.adjacency))
    assert (matrix == matrix.T).all()
    assert matrix.min() >= 0
    np.testing.assert_allclose(matrix.sum(axis=1), 1)
    assert not matrix[~whole.adjacency[::stride, ::stride] & ~np.eye(len(matrix), dtype=bool)].any()
    assert 1 - mixing.spectral_gap == pytest.approx(np.linalg.norm(matrix - 1 / len(matrix), 2), abs=1e-12)


@pytest.mark.parametrize("name", ["ring", "random"])
def test_a_graph_changes_every_so_many_rounds_and_follows_from_the_seed(name):
    changing = topology(name, 12, redraw=2)
    first, second, third = (edges_of(changing.graph(round)) for round in (1, 2, 3))
    assert first == second == edges_of(topology(name, 12).graph(99)) != third
    assert (
        third == edges_of(topology(name, 12, redraw=2).graph(4)) != edges_of(topology(name, 12, 1, redraw=2).graph(4))
    )


def test_links_are_lost_at_the_stated_rate():
    lossy = topology("complete", 30, link_loss=0.25)
    counts = [lossy.mixing(round, lossy.graph(1).nodes).edge_count for round in range(20)]
    assert np.mean(counts) == pytest.approx(0.75 * 435, rel=0.03)
    assert len(set(counts)) > 1


@pytest.mark.parametrize(
    "text",
    [
        "source,target\nNorth,South\nSouth,East\nEast,Zürich\n",
        "North,South\nsouth , EAST\nEast,Zürich",
        "from;to\nNorth;South\n\nSouth;East\nEast;Zürich\n",
        "Our links\ntarget\tsource\nNorth\tSouth\nSouth\tEast\nEast\tZürich\n",
    ],
)
def test_an_edge_list_names_sites(text):
    visits().to_csv("visits.csv", index=False)
    write("links.csv", text)
    federation = federation_of(by_hospital("visits.csv"), strategy="dsgd", topology="links.csv")
    assert edges_of(federation.start.topology.graph(1)) == pairs(
        ("North", "South"), ("South", "East"), ("East", "Zürich")
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[0, 1], [2, 3]], "disconnected: it has 2 separate groups, and no path leads from '0' to '2'"),
        ({"edges": [[0, 1], [1, 2]]}, "no path leads from '3' to '0'"),
        ({"edges": [[0, 1], [1, 4]]}, "edge 2: there is no client '4'"),
        ({"edges": [[0, 1, 2]]}, "edge 1: it is ['0', '1', '2']. Name two clients"),
        ("rign", "Did you mean 'ring'?"),
        ("gone.csv", "there is no file"),
        ("edges", "topology.edges: missing"),
        ("weighted.csv", "edges take no weights"),
        ("wide.csv", "its rows do not have two cells"),
        ("stranger.csv", "stranger.csv, line 3: there is no client '7'"),
        ({"name": "ring", "p": 0.5}, "topology.p: the topology ring does not take it"),
        ({"name": "random", "p": 1e-9}, "topology.p: none of 200 random graphs"),
        ({"redarw": 2}, "topology.redarw: unknown key. Did you mean 'redraw'?"),
        ({"link_loss": 1}, "topology.link_loss: it is 1"),
    ],
    ids=str,
)
def test_bad_graphs_are_refused(value, message):
    write("weighted.csv", "source,target,weight\n0,1,2\n")
    write("wide.csv", "0,1,2\n1,2,3\n")
    write("stranger.csv", "source,target\n0,1\n1,7\n")
    assert message in refusal(strategy="dsgd", topology=value)


def test_sizes_that_do_not_fit_are_refused():
    assert "7 clients do not fill a torus" in refusal(strategy="dsgd", topology="torus", partition={"clients": 7})
    assert "the limit is 200,000" in refusal(strategy="dsgd", topology="complete", partition={"clients": 700})
    with pytest.raises(fedsim.InputError, match="a graph may have 2,000"):
        topology("ring", 2001)


def test_a_strategy_with_a_server_says_that_it_uses_no_topology(caplog):
    assert "fedavg sends everything through a server" in refusal(topology="ring")
    with pytest.raises(fedsim.InputError, match="uses no topology"):
        federation_of(TINY | {"topology": "ring"})
    replaced = federation_of(TINY | {"strategy": "dsgd", "topology": "star"}, strategy="fedavg")
    assert replaced.settings.topology is None
    assert "topology is ignored" in caplog.text
    assert build(strategy="dsgd").settings.topology.name == "ring"


def test_a_run_repeats_from_any_folder_and_does_not_resume_on_another_graph():
    write("study/links.csv", "0,1\n1,2\n2,3\n")
    write("study/line.yaml", "{rounds: 2, data: wine, partition: {clients: 4}, strategy: dsgd, topology: links.csv}")
    finished = fedsim.run("study/line.yaml", "out")
    assert fedsim.run("out/scenario.yaml").model_sha256 == finished.model_sha256
    assert fedsim.run("out/scenario.yaml", overrides=["topology=complete"]).metrics["spectral_gap"] == pytest.approx(1)
    write("study/links.csv", "0,1\n1,2\n1,3\n")
    with pytest.raises(fedsim.InputError, match=r"links\.csv has changed"):
        fedsim.run("study/line.yaml", "out", resume=True, overrides=["rounds=3"])


def test_a_comparison_sweeps_graphs():
    write("links.csv", "0,1\n1,2\n2,3\n")
    grid = {"topology": ["complete", "links.csv"]}
    cells = compare({"dsgd": {"strategy": "dsgd"}}, seeds=[0], grid=grid, workers=1).cells
    # A path of four has the weights 1/3, and the Laplacian's second eigenvalue 2 - sqrt(2).
    assert cells["spectral_gap"].tolist() == pytest.approx([1, (2 - math.sqrt(2)) / 3])
    assert str(Path("links.csv").resolve()) in Path("out/scenario.yaml").read_text()


def test_a_strategy_that_does_not_ask_for_a_graph_is_told_how_to():
    class Forgetful(fedsim.Strategy):
        def aggregate(self, updates):
            updates.round.mixing()

    with pytest.raises(fedsim.RunError, match="uses_topology = True"):
        run(strategy=Forgetful)
