"""FedTreeLoRA's groups, as tables and charts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedsim import Chart, Exhibit, Note, Round, Table, Tree
from fedsim.toolkit.options import listed

if TYPE_CHECKING:
    from fedsim.strategies.lora.fedtreelora import FedTreeLoRA

_NAMED_AT_MOST = 10


def exhibits(method: "FedTreeLoRA", blocks: Sequence[int], round: Round) -> list[Exhibit]:
    if not method.members:
        return [
            Note(f"The run ended within the {method.warmup} rounds of warm-up, so there is no tree. Raise `rounds`.")
        ]
    founders = method.members[: method.founders]
    order = _in_tree_order(method)
    clients = [method.members[member] for member in order]
    layers = dict(zip(map(_block_name, blocks), method.partitions, strict=True))
    shown: list[Exhibit] = [
        Note(_summary(method, round)),
        Tree("The clients' tree", founders, method.merges, _tree_caption(method)),
        Chart(
            "Who shares which block",
            {"client": clients} | {name: [groups[member] for member in order] for name, groups in layers.items()},
            "In each block, from the input on the left, clients of one colour average their adapters.",
            kind="groups",
        ),
    ]
    reports = [round.reports.get(client, {}) for client in clients]  # a small real site withholds its own
    shares = {_block_name(block): [report.get(str(block)) for report in reports] for block in blocks}
    if any(share is not None for column in shares.values() for share in column):
        caption = "The cluster expert's share, lam; the rest goes to all other clients' mean. Blank blocks do not mix."
        shown.append(Chart("Learned mixing weights", {"client": clients} | shares, caption, kind="heatmap"))
    counts = sorted({count for scores in method.scores for count in scores})[:12]
    columns = {"block": [block + 1 for block in blocks], "groups": [max(groups) + 1 for groups in method.partitions]}
    scores = {f"score of {count}": [scores.get(count, "") for scores in method.scores] for count in counts}
    caption = "The silhouette of each number of groups that was considered; one group scores tau. splits.csv has all."
    return [*shown, Table("Each block's scores", columns | scores, caption)]


def sharing(method: "FedTreeLoRA", blocks: Sequence[int]) -> Table:
    layers = {f"block_{block + 1}": groups for block, groups in zip(blocks, method.partitions, strict=True)}
    return Table("", {"client": method.members} | layers)


def splits(method: "FedTreeLoRA", blocks: Sequence[int]) -> Table:
    rows = [
        (block + 1, count, scores.get(count), int(count == max(groups) + 1))
        for block, groups, scores in zip(blocks, method.partitions, method.scores, strict=True)
        for count in scores or [max(groups) + 1]
    ]
    return Table("", dict(zip(("block", "groups", "score", "chosen"), zip(*rows, strict=True), strict=True)))


def _summary(method: "FedTreeLoRA", round: Round) -> str:
    counts = ", ".join(str(max(groups) + 1) for groups in method.partitions)
    sentences = [f"From the first block to the last, the number of groups is {counts}."]
    if method.p_value is not None:
        sentences.append(_evidence(method, method.p_value))
    if method.is_gated():
        sentences.append(
            f"The tree's two halves have a likeness of {method.likeness:.2f}, which reaches the gate of {method.gate}, "
            "so nothing is split."
        )
    if method.unmeasured:
        sentences.append(
            f"Grouped without evidence, because they have too few rows or did not answer: {_some(method.unmeasured)}."
        )
    if late := method.members[method.founders :]:
        sentences.append(f"Placed after the tree was built, which is fedsim's extension: {_some(late)}.")
    if absent := [client for client in round.clients if client not in method.members]:
        sentences.append(f"In no group, because they never finished a warm-up: {_some(absent)}.")
    sentences.append("The server sees each adapter, and a group of two can work out each other's: this is not private.")
    return " ".join(sentences)


def _evidence(method: "FedTreeLoRA", p_value: float) -> str:
    if p_value > method.alpha:
        return f"The clients' gradients do not show that they differ (p = {p_value:.3f}), so nothing is split."
    differ = f"The clients' gradients show that they differ (p = {p_value:.3f})"
    if max(method.finest()) or method.is_gated():
        return f"{differ}."
    return f"{differ}, but no cut scores more than one group does. To split them anyway, set `fixed_c`."


def _tree_caption(method: "FedTreeLoRA") -> str:
    by = (
        "their gradients" if method.distance == "gradient" else f"the {method.distance} distance of B after the warm-up"
    )
    return f"By {by}." if method.p_value is None else f"By {by}. Clients that the test cannot tell apart meet at 0."


def _in_tree_order(method: "FedTreeLoRA") -> list[int]:
    """The founders as the dendrogram lists them, then the latecomers."""
    leaves = Tree("", method.members[: method.founders], method.merges).order()
    return [*leaves, *range(method.founders, len(method.members))]


def _block_name(block: int) -> str:
    return str(block + 1)


def _some(names: list[str]) -> str:
    return listed(names, _NAMED_AT_MOST)
