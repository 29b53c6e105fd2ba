"""The ensemble in XGBoost's JSON format."""

import json
from itertools import accumulate
from typing import Any

import numpy as np

from fedsim import Weights
from fedsim.clients.trees.columns import category_starts
from fedsim.clients.trees.ensemble import Ensemble

_VERSION = [2, 0, 0]
_NO_PARENT = 2**31 - 1


def xgboost_json(model: Ensemble, weights: Weights) -> bytes:
    """The starting margins are in the first trees, so `base_score` is the one that adds nothing."""
    arrays, columns, margins = {name: tensor.numpy() for name, tensor in weights.items()}, model.columns, model.margins
    objective, base_score = _objective(model)
    roots = arrays["roots"].ravel().tolist()
    booster = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(roots))},
        "iteration_indptr": list(range(0, len(roots) + 1, margins)),
        "tree_info": [number % margins for number in range(len(roots))],
        "trees": [_tree(model, arrays, root) | {"id": number} for number, root in enumerate(roots)],
    }
    sizes = {"num_class": margins if margins > 1 else 0, "num_feature": len(columns), "num_target": 1}
    learner = {
        "attributes": _attributes(model),
        "feature_names": [column.name for column in columns],
        "feature_types": ["float" if column.categories is None else "c" for column in columns],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {name: str(value) for name, value in (sizes | {"base_score": base_score}).items()},
        "objective": objective,
    }
    # XGBoost's parser does not read \u escapes.
    return json.dumps({"learner": learner, "version": _VERSION}, separators=(",", ":"), ensure_ascii=False).encode()


def _objective(model: Ensemble) -> tuple[dict[str, Any], float]:
    usual = {"reg_loss_param": {"scale_pos_weight": "1"}}
    if model.preparation.task == "survival":
        return {"name": "survival:cox"}, 1.0
    if model.preparation.task == "regression":
        return {"name": "reg:squarederror"} | usual, 0.0
    if model.margins == 1:
        return {"name": "binary:logistic"} | usual, 0.5
    return {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(model.margins)}}, 0.0


def _tree(model: Ensemble, arrays: dict[str, Any], root: int) -> dict[str, Any]:
    levels = [np.array([root])]
    while len(parents := levels[-1][arrays["left"][levels[-1]] != levels[-1]]):
        levels.append((arrays["left"][parents, None] + [0, 1]).ravel())
    nodes, width = np.concatenate(levels), len(model.columns)
    own = {name: arrays[name][nodes] for name in ("left", "input", "threshold", "set", "value", "gain", "cover")}
    is_split, starts = own["left"] != nodes, category_starts(model.columns)
    left = 2 * is_split.cumsum() - 1
    with_sets = np.flatnonzero(own["set"])
    sets = [
        np.flatnonzero(
            arrays["sets"][first + arrays["category_bins"][starts[column] + 1 : starts[column + 1]]]
        ).tolist()
        for first, column in zip(own["set"][with_sets].tolist(), own["input"][with_sets].tolist(), strict=True)
    ]
    lists = {
        "left_children": np.where(is_split, left, -1),
        "right_children": np.where(is_split, left + 1, -1),
        "parents": np.append(_NO_PARENT, np.flatnonzero(is_split).repeat(2)),
        "split_indices": own["input"] % width,
        "split_conditions": np.where(is_split, own["threshold"] * (own["set"] == 0), own["value"]),
        "split_type": (own["set"] > 0).astype(int),
        "default_left": (is_split & (own["input"] < width)).astype(int),
        "base_weights": own["value"],
        "loss_changes": own["gain"],
        "sum_hessian": own["cover"],
        "categories_nodes": with_sets,
    }
    sizes = {"num_deleted": 0, "num_feature": width, "num_nodes": len(nodes), "size_leaf_vector": 1}
    return {name: values.tolist() for name, values in lists.items()} | {
        "categories": [category for members in sets for category in members],
        "categories_segments": [0, *accumulate(map(len, sets))][:-1],
        "categories_sizes": list(map(len, sets)),
        "tree_param": {name: str(size) for name, size in sizes.items()},
    }


def _attributes(model: Ensemble) -> dict[str, str]:
    """What a user needs to code the inputs and to read the outputs, as JSON texts.

    XGBoost's own table of names is left out: given another spelling, such as a capital, it takes the next category.
    """
    categories = {column.name: column.categories for column in model.columns if column.categories is not None}
    found = {"categories": categories, "classes": model.preparation.classes[:: model.sign]}
    return {name: json.dumps(value) for name, value in found.items()}
