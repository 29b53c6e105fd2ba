"""The trees of all instances, for the report. A result is a row of instances.csv."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedsim import Chart, Exhibit, Note, Table
from fedsim.clients.optimization.branch_and_cut.families import FAMILIES

Results = Sequence[Mapping[str, Any]]
STOPPED = "node limit"
_LISTED = "instance", "nodes", "expert_nodes", "formula", "agreement", "deviations", "optimum", "status"


def table_of(results: Results, names: Sequence[str], title: str = "", caption: str = "") -> Table:
    return Table(title, {name: [each[name] for each in results] for name in names}, caption)


def findings(results: Results, node_limit: int) -> Iterator[Exhibit]:
    ranked = sorted(results, key=lambda each: -each["nodes"] / each["expert_nodes"])
    worst, nodes, experts = ranked[0], *(sum(each[name] for each in results) for name in ("nodes", "expert_nodes"))
    text = f"The policy's trees have {nodes:,} nodes in all, and those of efficacy with strong branching {experts:,}."
    if worst["nodes"] > worst["expert_nodes"]:
        text += f" On {worst['instance']} it needs {worst['nodes']:,} against {worst['expert_nodes']:,}"
        agreement = worst["agreement"]
        text += "." if agreement is None else f", with {agreement:.0%} agreement with strong branching."
    if stopped := sum(each["status"] == STOPPED for each in results):
        text += (
            f" Instances stopped at {node_limit:,} nodes: {stopped}. Their sizes are lower bounds; "
            "raise client.node_limit to finish them."
        )
    yield Note(text, conclusion=True)

    if compared := [each for each in ranked if each["agreement"] is not None]:
        columns = {"agreement with strong branching": [each["agreement"] for each in compared]}
        columns["nodes / the expert's nodes"] = [each["nodes"] / each["expert_nodes"] for each in compared]
        caption = (
            "A point for each instance. High on the right, the policy imitates well and still builds a large tree."
        )
        yield Chart("Tree size against agreement", columns, caption, "scatter", log=True)
    for family in FAMILIES:
        if own := sorted((each for each in results if each["family"] == family), key=lambda each: each["blocks"]):
            series = {"blocks": "blocks", "policy": "nodes", "formula": "formula", "expert": "expert_nodes"}
            columns = {title: [each[name] for each in own] for title, name in series.items()}
            known = {title: values for title, values in columns.items() if any(values)}
            yield Chart(f"Nodes on {family}", known, "The expert is efficacy with strong branching.", log=True)
    used = [name for name in _LISTED if any(each[name] is not None for each in results)]
    yield table_of(ranked, used, "Instances", "Those on which the policy loses most come first.")
