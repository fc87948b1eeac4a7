"""Random decision trees, as the attributes of ONNX's tree ensembles."""

from collections import defaultdict

import numpy as np

ALL_MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
# Features and thresholds come from these, so that they often meet.
EDGES = np.float32([-np.inf, -2, -1, -1e-45, -0.0, 0, 1e-45, 0.5, 1, 1 + 2**-23, 3, np.inf])
FEATURES = 5


def rows_at_edges(random, count):
    return random.choice(np.float32([*EDGES, np.nan]), (count, FEATURES))


def forest(random, prefix, scores, *, trees=11, depth=5, modes=ALL_MODES, thresholds=EDGES):
    """`scores(tree)` gives a new leaf's, by target. Ids have gaps, as XGBoost's may."""
    attributes = defaultdict(list)

    def add(kind, **values):
        for name, value in values.items():
            attributes[f"{kind}_{name}"].append(value)

    def grow(tree, node, level):
        is_leaf = level == depth or random.random() < 0.15
        children = [0, 0] if is_leaf else random.permutation([2 * node + 1, 2 * node + 2]).tolist()
        add("nodes", treeids=tree, nodeids=node, featureids=int(random.integers(FEATURES)))
        add("nodes", modes="LEAF" if is_leaf else modes[random.integers(len(modes))])
        add("nodes", values=float(random.choice(thresholds)))
        add("nodes", truenodeids=children[0], falsenodeids=children[1])
        add("nodes", missing_value_tracks_true=int(random.integers(2)))
        for target, weight in scores(tree).items() if is_leaf else ():
            add(prefix, treeids=tree, nodeids=node, ids=target, weights=float(weight))
        for child in () if is_leaf else children:
            grow(tree, child, level + 1)

    for tree in range(trees):
        grow(tree, 0, 0)
    return dict(attributes)
