"""The shape of the package: its imports, and how much of it one round crosses."""

import ast
import re
import sys
from pathlib import Path

import grimp
import networkx
import pytest

import fedsim
from fedsim.strategies import FedAvg

from released.interface import listed_names
from support import ROOT, run, write

METHODS = ("fedsim.strategies", "fedsim.clients")


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_no_import_goes_in_a_circle_even_for_types(depth):
    imports, graph = grimp.build_graph("fedsim", cache_dir=None), networkx.DiGraph()
    for module in (module for module in imports.modules if not module.startswith(METHODS)):
        for imported in imports.find_modules_directly_imported_by(module):
            graph.add_edge(*(".".join(name.split(".")[:depth]) for name in (module, imported)))
    graph.remove_edges_from(list(networkx.selfloop_edges(graph)))
    assert len(graph) > 15
    assert next(networkx.simple_cycles(graph), None) is None


def test_the_built_in_methods_import_only_public_names():
    used = set()
    for path in (path for folder in ("strategies", "clients") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fedsim"):
                used |= {f"{node.module}.{each.name}" for each in node.names if not node.module.startswith(METHODS)}
    registries = {"fedsim.common.registry.Entry", "fedsim.common.registry.exported"}
    assert len(used) > 100
    assert used - registries - set(listed_names()) == set()


def test_a_copy_of_a_built_in_method_trains_the_same_model():
    write("own_client.py", (ROOT / "clients/scaffold.py").read_text())
    strategy = (ROOT / "strategies/scaffold.py").read_text().replace("fedsim.clients.scaffold", "own_client")
    write("own.py", strategy.replace('client = "scaffold"', 'client = "own_client:ScaffoldClient"'))
    assert run(strategy="./own.py:Scaffold").model_sha256 == run(strategy="scaffold").model_sha256


def test_a_round_of_fedavg_crosses_few_files():
    rounds, package = [set()], Path(fedsim.__file__).parent

    def note(frame, event, argument):
        if frame.f_code is FedAvg.aggregate.__code__ and event == "call":
            rounds.append(set())
        if frame.f_code.co_filename.startswith(str(package)):
            rounds[-1].add(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        fedsim.run("noniid", overrides={"rounds": 4, "evaluate.every": 0, "runtime.workers": 1})
    finally:
        sys.setprofile(None)
    assert len(rounds) == 5
    assert 10 < max(map(len, rounds[1:-1])) <= 25


def test_the_diagram_has_a_rounds_hooks_in_the_order_of_their_calls():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    diagram = page[page.index("each        select") : page.index("each        instruct_personalising")]
    drawn = [word for word in re.findall(r"\w+", diagram) if word not in ("each", "round", "batch")]
    drawn[-5:-1] = "reply", "on_client", "on_server", "aggregate"  # their arrows point to the left
    calls = []

    def traced(base, **flags):
        def noting(name):
            return lambda *arguments: calls.append(name) or getattr(base, name)(*arguments)

        return type(base.__name__, (base,), {name: noting(name) for name in drawn if hasattr(base, name)} | flags)

    strategy, transforms = traced(FedAvg, queries={"any": print}), [{"name": traced(fedsim.Transform)}]
    one_step = {"rounds": 1, "train": {"steps": 1}, "clients_per_round": 1}
    run(strategy=strategy, client=traced(fedsim.Client), transforms=transforms, **one_step)
    assert calls[calls.index("select") : calls.index("follow_up") + 1] == drawn
