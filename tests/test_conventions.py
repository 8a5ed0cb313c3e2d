"""What keeps the source readable: shapes that are true, and annotations that say something."""

import ast
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jaxtyping import Array, Float, Int
from shape_checks import ShapeError, checked
from toys import ROOT


class Pair(NamedTuple):
    rows: Float[Array, "batch width"]
    labels: Int[Array, " batch"] | None


@checked
def row_sums(pair: Pair, weights: Float[Array, " width"]) -> tuple[Float[Array, " batch"], int]:
    return pair.rows.sum(-1), len(weights)


def test_true_shapes_pass_whatever_holds_them():
    given = Pair(np.ones((3, 2), "f"), np.arange(3)), np.ones(2, "f")
    assert row_sums(*given)[0].shape == jax.eval_shape(row_sums, *given)[0].shape == (3,)


@pytest.mark.parametrize(
    ("pair", "weights", "blamed"),
    [
        (Pair(np.ones((3, 2)), np.arange(4)), np.ones(2), "pair.labels"),
        (Pair(np.ones((3, 2)), None), np.ones((2, 1)), "weights"),
        (Pair(np.ones((3, 2)), None), np.arange(2), "weights"),
        (Pair(np.ones((5, 3, 2)), None), np.ones(2), "return"),
    ],
)
def test_a_false_shape_or_dtype_fails(pair, weights, blamed):
    with pytest.raises(ShapeError, match=blamed):
        row_sums(pair, weights)


def test_under_a_twentieth_of_the_annotations_are_a_bare_any():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "ddpg_jax").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    found = [getattr(node, field, None) for node in nodes for field in ("annotation", "returns")]
    annotations = [ast.unparse(each) for each in found if each]
    assert annotations.count("Any") / len(annotations) < 0.05
