"""Tree ensembles: the two operators that list nodes by their ids, and their successor."""

from __future__ import annotations

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.operators.ml import operands, scores
from bevel.compiler.frontends.onnx.operators.ml.operands import array
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import ensembles
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.forests import Forest, Test
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, FLOAT64, Array

_LEAF = -1
_MODES = {b"LEAF": _LEAF, **{f"BRANCH_{one.name}".encode(): one for one in Test if one <= Test.NEQ}}
_AGGREGATES = {  # In the order of their numbers.
    "AVERAGE": Reduction.SUM,
    "SUM": Reduction.SUM,
    "MIN": Reduction.MINIMUM,
    "MAX": Reduction.MAXIMUM,
}


def _rows(call: OnnxCall) -> Tensor:
    return operands.rows(call, FLOAT64 if call[0].dtype is FLOAT64 else FLOAT32)


def _in_range(name: str, values: Array, end: Array | int) -> Array:
    if len(wrong := values[(values < 0) | (values >= end)]):
        raise ModelError(f"its {name} has {wrong[0]}, which is out of range")
    return values


def _passes_nan(call: OnnxCall, count: int) -> Array:
    flags = array(call, "nodes_missing_value_tracks_true", bool, 0, count)
    return flags if len(flags) else np.zeros(count, bool)


class _Ids:
    """Finds nodes by their tree's id and their own."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        keys = self._keys(trees, nodes)
        self._sorted, self._positions = np.unique(keys, return_index=True)
        if not 0 < len(keys) == len(self._sorted):
            raise ModelError("it must have nodes, and no two with the same ids")

    @staticmethod
    def _keys(trees: Array, nodes: Array) -> Array:
        trees, nodes = (_in_range("list of ids", one, 2**31) for one in (trees, nodes))
        return np.asarray(trees << 31 | nodes)

    def positions(self, trees: Array, nodes: Array) -> Array:
        keys = self._keys(trees, nodes)
        places = np.searchsorted(self._sorted, keys).clip(max=len(self._sorted) - 1)
        if len(absent := np.flatnonzero(self._sorted[places] != keys)):
            raise ModelError(f"its tree {trees[absent[0]]} has no node {nodes[absent[0]]}")
        return self._positions.take(places)


def _forest_by_ids(call: OnnxCall, prefix: str, targets: int) -> Forest:
    """`prefix` begins the names of the attributes that hold the scores."""
    call.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    names = call.attribute("nodes_modes", [])
    if unknown := set(names) - _MODES.keys():
        raise ModelError(f"its nodes_modes has {min(unknown).decode(errors='replace')!r}")
    tests, count = np.array([_MODES[name] for name in names], np.int8), len(names)
    trees, nodes, features, *successors = (
        array(call, f"nodes_{name}ids", np.int64, count)
        for name in ("tree", "node", "feature", "truenode", "falsenode")
    )
    ids, is_branch = _Ids(trees, nodes), tests != _LEAF
    links = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    weights = array(call, f"{prefix}_weights", np.float64)
    *owners, columns = (
        array(call, f"{prefix}_{name}ids", np.int64, len(weights)) for name in ("tree", "node", "")
    )
    scored = links[ids.positions(*owners)]
    is_kept = scored < 0  # Some converters give branches scores too, which count for nothing.
    return Forest(
        roots=links[np.sort(np.unique(trees, return_index=True)[1])],
        tests=tests[is_branch],
        features=_in_range("nodes_featureids", features[is_branch], 2**30),
        thresholds=array(call, "nodes_values", np.float64, count)[is_branch],
        passes_nan=_passes_nan(call, count)[is_branch],
        links=np.stack(
            [links[ids.positions(trees[is_branch], one[is_branch])] for one in successors], 1
        ),
        leaves=count - int(is_branch.sum()),
        score_leaves=~scored[is_kept],
        score_targets=_in_range(f"{prefix}_ids", columns, targets)[is_kept],
        scores=weights[is_kept],
        targets=targets,
    )


def _forest_by_positions(call: OnnxCall) -> Forest:
    call.ignore("nodes_hitrates")
    tests = _in_range("nodes_modes", array(call, "nodes_modes", np.int64), len(Test))
    weights, count, targets = array(call, "leaf_weights", np.float64), len(tests), _targets(call)
    roots = _in_range("tree_roots", array(call, "tree_roots", np.int64), count)
    if not len(roots):
        raise ModelError("it has no trees")

    def links(side: str) -> Array:
        is_leaf, name = array(call, f"nodes_{side}leafs", bool, count), f"nodes_{side}nodeids"
        ends = np.where(is_leaf, len(weights), count)
        positions = _in_range(name, array(call, name, np.int64, count), ends)
        return np.where(is_leaf, ~positions, positions)

    values, branches = (
        array(call, "membership_values", np.float64),
        np.flatnonzero(tests == Test.MEMBER),
    )
    sets = np.split(
        values, np.flatnonzero(np.isnan(values)) + 1
    )  # NaN ends each, and is no member.
    if len(sets) < len(branches):
        raise ModelError(f"its membership_values has fewer sets than the {len(branches)} it tests")
    return Forest(
        roots=roots,
        tests=tests,
        features=_in_range(
            "nodes_featureids", array(call, "nodes_featureids", np.int64, count), 2**30
        ),
        thresholds=array(call, "nodes_splits", np.float64, count),
        passes_nan=_passes_nan(call, count),
        links=np.stack([links("true"), links("false")], 1),
        leaves=len(weights),
        score_leaves=np.arange(len(weights)),
        score_targets=_in_range(
            "leaf_targetids", array(call, "leaf_targetids", np.int64, len(weights)), targets
        ),
        scores=weights,
        targets=targets,
        members=dict(zip(branches.tolist(), sets, strict=False)),
    )


def _targets(call: OnnxCall) -> int:
    targets: int = call.attribute("n_targets", 0)
    if not 0 < targets < 2**30:
        raise ModelError(f"it cannot have {targets} targets")
    return targets


def _aggregated(call: OnnxCall, forest: Forest, name: str) -> Tensor:
    builder, x, kind = call.builder, _rows(call), _AGGREGATES[name]
    totals = ensembles.aggregate(builder, x, forest, kind)
    if name == "AVERAGE":
        return map_elements(builder, lambda total: total / len(forest.roots), totals)
    if name == "SUM":
        return totals
    scored = ensembles.has_scores(builder, x, forest)
    return builder.compute(totals.shape, lambda at: select(scored(*at), totals[at], 0))


def _plus(call: OnnxCall, totals: Tensor, base: Array) -> Tensor:
    if not len(base):
        return totals
    addend = call.builder.constant(base.astype(totals.dtype.numpy))
    return map_elements(call.builder, Expression.__add__, totals, addend)


@operator("ai.onnx.ml.TreeEnsemble")
def _ensemble(call: OnnxCall) -> Tensor:
    name = call.choice("aggregate_function", dict(enumerate(_AGGREGATES)))
    return scores.transformed(call, _aggregated(call, _forest_by_positions(call), name))


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def _regress(call: OnnxCall) -> Tensor:
    forest = _forest_by_ids(call, "target", _targets(call))
    name = call.choice("aggregate_function", {one: one for one in _AGGREGATES})
    base = array(call, "base_values", np.float64, 0, forest.targets)
    totals = _plus(call, _aggregated(call, forest, name), base)
    return scores.transformed(call, operands.converted(call, totals, FLOAT32))


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def _classify(call: OnnxCall) -> list[Tensor]:
    builder, labels = call.builder, operands.class_labels(call, "classlabels_int64s")
    x, forest = _rows(call), _forest_by_ids(call, "class", len(labels))
    base = array(call, "base_values", np.float64, *range(len(labels) + 1))
    totals = ensembles.aggregate(builder, x, forest, Reduction.SUM)
    scored = ensembles.has_scores(builder, x, forest)
    if len(labels) == 2:
        return _classify_in_two(call, forest, totals, scored, base)
    totals = _plus(call, totals, np.pad(base, (0, len(labels) - len(base))) if len(base) else base)

    def contending(at: Indices) -> Expression:
        return select(scored(*at) | (at[1] < len(base)), totals[at], -np.inf)

    if len(labels) == 1:
        label = builder.compute(
            totals.shape[:1], lambda at: scores.binary_label(totals[at[0], 0] > 0, labels)
        )
    else:
        label = scores.best_label(builder, builder.compute(totals.shape, contending), labels)
    return [label, scores.transformed(call, operands.converted(call, totals, FLOAT32))]


def _classify_in_two(
    call: OnnxCall, forest: Forest, totals: Tensor, scored: ensembles.Flags, base: Array
) -> list[Tensor]:
    """Converters give only the second class's scores, and list them under the first.

    If none is negative they are probabilities, and otherwise margins.
    """
    builder, labels = call.builder, operands.class_labels(call, "classlabels_int64s")
    is_probability = len(set(forest.score_targets.tolist())) == 1 and forest.scores.min() >= 0
    first_base, second_base = np.pad(base, (0, 2 - len(base))).tolist()

    def score(at: Indices) -> Expression:
        first, second = totals[at[0], 0], totals[at[0], 1]
        plain = select(scored(*at), select(at[1] > 0, second, first + first_base), 0)
        if len(base) < 2:
            return plain
        margin = first + second_base
        return select(scored(at[0], 1), select(at[1] > 0, margin, -margin), plain)

    raw = builder.compute(totals.shape, score)

    def label(at: Indices) -> Expression:
        deciding = select(
            scored(at[0], 1), raw[at[0], 1], select(scored(at[0], 0), raw[at[0], 0], 0)
        )
        return scores.binary_label(deciding > (0.5 if is_probability else 0), labels)

    narrow = operands.converted(call, raw, FLOAT32)
    result = listed = scores.transformed(call, narrow)
    if len(base) < 2:
        implied = scores.both_classes(call, narrow, is_probability=is_probability)
        result = builder.compute(
            raw.shape, lambda at: select(scored(at[0], 1), listed[at], implied[at])
        )
    return [builder.compute(raw.shape[:1], label), result]
