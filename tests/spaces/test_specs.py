import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ddpg_jax import BoundedArraySpec, InputError
from ddpg_jax.spaces.packing import Packing

KEY = jax.random.key(0)
LARGEST = np.finfo(np.float32).max


def test_a_scalar_is_not_a_vector_of_one():
    scalar, vector = (BoundedArraySpec(shape, np.float32, -1, 1, "torque") for shape in [(), (1,)])
    assert scalar != vector
    assert (scalar.sample(KEY).shape, vector.sample(KEY).shape) == ((), (1,))
    with pytest.raises(InputError, match=r"torque must have shape \(\), got \(1,\)"):
        scalar.validate(vector.sample(KEY))
    with pytest.raises(InputError, match=r"shape \(1,\), got \(\)"):
        vector.validate(scalar.sample(KEY))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.float32, [0, -5], [1, 20]),
        (np.float32, 0.1, 0.1),
        (np.float32, -LARGEST, LARGEST),
        (np.float32, 3, None),
        (np.float32, None, [-2, np.inf]),
        (np.float32, [0, None], [None, 1]),
        (np.float64, -0.1, 0.1),
        (np.float16, None, None),
        (np.int32, 0, None),
        (np.int32, None, None),
        (np.int32, -np.inf, -7),
        (np.int64, None, None),
        (np.uint8, 0, 255),
        (np.int8, -100, 100),
        (bool, None, None),
    ],
)
def test_samples_are_valid(dtype, low, high):
    spec = BoundedArraySpec((2,), dtype, low, high)
    samples = np.asarray(spec.sample(KEY, (200,)))
    assert np.isfinite(samples).all()
    assert (len(np.unique(samples)) > 1) == (low is None or low != high)
    for sample in samples:
        assert spec.validate(sample) is sample


def test_samples_are_uniform_and_reach_both_integer_bounds():
    floats = BoundedArraySpec((2,), np.float32, [0, -5], [1, 20]).sample(KEY, (4000,))
    assert stats.kstest(floats[:, 1], stats.uniform(-5, 25).cdf).pvalue > 0.01
    values, counts = np.unique(
        BoundedArraySpec((), np.int32, -1, 2).sample(KEY, (4000,)), return_counts=True
    )
    assert values.tolist() == [-1, 0, 1, 2]
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (np.float32([0.5, 21]), "must lie in"),
        (np.float32([np.nan, 0]), "must lie in"),
        (np.int32([0, 0]), "dtype float32, got int32"),
        (["a", "b"], "dtype float32"),
    ],
)
def test_validate_names_the_fault(value, complaint):
    with pytest.raises(InputError, match=f"thrust.*{complaint}"):
        BoundedArraySpec((2,), np.float32, [0, -5], [1, 20], "thrust").validate(value)


def test_python_numbers_validate_by_kind():
    assert BoundedArraySpec((), np.float32, 0, 0.1).validate(0.1) == 0.1
    assert BoundedArraySpec((1,), np.int32, 0).validate([3]) == [3]
    assert BoundedArraySpec((), np.int32, 0.5, 3.5) == BoundedArraySpec((), np.int32, 1, 3)
    with pytest.raises(InputError, match="dtype int32"):
        BoundedArraySpec((), np.int32, 0, 1).validate(0.5)


@pytest.mark.parametrize(
    ("low", "high", "complaint"),
    [(1, 0, "minimum <= maximum"), ([0, 0, 0], 1, r"minimum has shape \(3,\)"), (0, np.nan, "NaN")],
)
def test_impossible_bounds_are_refused(low, high, complaint):
    with pytest.raises(InputError, match=complaint):
        BoundedArraySpec((2,), np.float32, low, high)


def test_a_spec_describes_itself_and_compares_by_value():
    spec = BoundedArraySpec((1,), np.int32, 0, 21, "sum")
    assert repr(spec) == (
        "BoundedArraySpec(shape=(1,), dtype=int32, minimum=0, maximum=21, name='sum')"
    )
    assert {spec} == {BoundedArraySpec([1], jnp.int32, [0], 21.0, "sum")}
    assert spec != BoundedArraySpec((1,), np.int32, 0, 22, "sum")


def test_packing_flattens_nested_batches():
    specs = {
        "grid": BoundedArraySpec((2, 3), np.uint8),
        "rest": (BoundedArraySpec((), bool), BoundedArraySpec((1,), np.float32)),
    }
    packing = Packing.of_observation(specs)
    tree = jax.tree.map(lambda spec: spec.sample(KEY, (4, 5)), specs)
    flat = packing.pack(tree, batched=True)
    assert (flat.shape, flat.dtype) == ((4, 5, 8), np.float32)
    columns = [leaf.reshape(4, 5, -1) for leaf in jax.tree.leaves(tree)]
    np.testing.assert_array_equal(flat, np.concatenate(columns, -1))
    lone = Packing.of_observation(specs["grid"])
    np.testing.assert_array_equal(lone.unpack(flat[..., :6]), tree["grid"], strict=True)
    with pytest.raises(InputError, match=r"observation\['rest'\]\[1\].*\(1,\).*\(4, 1\)"):
        packing.pack({**tree, "rest": (tree["rest"][0], jnp.zeros((4, 1)))}, batched=True)
