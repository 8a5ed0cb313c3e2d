"""Each fused kernel against the plain pass: on a card, or else in Triton's interpreter."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from toys import assert_close, assert_same_bits, slow

from ddpg_jax.algorithm import networks
from ddpg_jax.backends import matmuls
from ddpg_jax.backends.kernels import availability, perceptron, primitive, shapes
from ddpg_jax.backends.kernels.shapes import LAYERS, Shape, StepNumbers, Tiling

pytest.importorskip("triton")
pytestmark = pytest.mark.without_nan_check  # Outputs that nothing reads are left unwritten.

from triton.runtime import interpreter  # noqa: E402

from ddpg_jax.backends.kernels import calls, launch  # noqa: E402

MEMBERS = 2
LARGE_FITS = availability.is_interpreted() or availability.has_large_shared_memory(jax.devices()[0])


@pytest.fixture(autouse=True)
def _within_bounds(monkeypatch):
    """In the interpreter, every load and store must fall inside one of the kernel's arrays."""
    spans, builder, interpret = [], interpreter.InterpreterBuilder, launch.interpret

    def noting(kernel, grid, arrays, constants):
        spans[:] = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in jax.tree.leaves(arrays)]
        interpret(kernel, grid, arrays, constants)

    def checked(access, mask_place):
        def within(self, pointers, *rest, **named):
            mask = np.broadcast_to(rest[mask_place].data, pointers.data.shape)
            used = pointers.data[mask.astype(bool)]
            assert np.any([(low <= used) & (used < high) for low, high in spans], 0).all()
            return access(self, pointers, *rest, **named)

        return within

    monkeypatch.setattr(launch, "interpret", noting)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))


def random_shape(seed):
    """Mostly odd sizes, of one tile or a few."""
    rng = np.random.default_rng(seed)
    batch, obs, first, second = (int(x) for x in rng.integers([1, 1, 3, 3], [50, 45, 100, 80]))
    parts = (obs, int(rng.integers(1, 9))) if seed % 3 else (obs,)
    outputs = 1 if seed % 4 < 2 else int(rng.integers(2, 24))
    size = ["medium", "small", "large"][seed % (3 if LARGE_FITS else 2)]
    count, tiling = int(rng.integers(1, 3)), Tiling(size, size, size)
    return Shape(batch, parts, first, second, outputs, bool(seed % 2), count, "float32", tiling)


def random_arrays(shape, seed=0):
    """Networks, their inputs, and a gradient at their outputs."""
    rng = np.random.default_rng(seed)

    def normal(*size):
        scale = size[0] ** -0.5 if len(size) == 2 else 0.5
        return np.float32(rng.normal(0, scale, (MEMBERS, *size)))

    widths = shape.inputs, shape.first, shape.second, shape.outputs
    sizes = [size for n in range(3) for size in (widths[n : n + 2], widths[n + 1 : n + 2])]
    nets = tuple(
        {name: normal(*size) for name, size in zip(LAYERS, sizes, strict=True)}
        for _ in range(shape.networks)
    )
    inputs = tuple(np.float32(rng.normal(size=(MEMBERS, shape.batch, n))) for n in shape.parts)
    return nets, inputs, normal(shape.networks, shape.batch, shape.outputs)


def numpy_outputs(shape, nets, inputs):
    kind, x = "layer_norm" if shape.layer_norm else "plain", np.float64(np.concatenate(inputs, -1))
    return np.array(
        [
            [oracle.network(kind, {k: v[member] for k, v in p.items()}, x[member]) for p in nets]
            for member in range(MEMBERS)
        ]
    )


def plain_gradients(shape, nets, inputs, dy):
    """By JAX's own differentiation of the textbook formula."""

    def loss(nets, x, dy):
        def hidden(z):
            return jax.nn.relu(jax.nn.standardize(z, epsilon=1e-6) if shape.layer_norm else z)

        def output(p):
            h = hidden(hidden(x @ p["W1"] + p["b1"][None]) @ p["W2"] + p["b2"][None])
            return h @ p["W3"] + p["b3"][None]

        return (jnp.stack([output(p) for p in nets]) * dy).sum()

    with jax.default_matmul_precision("highest"):
        return jax.jit(jax.vmap(jax.grad(loss, (0, 1))))(nets, np.concatenate(inputs, -1), dy)


def relative_error(got, right):
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True)
    return np.max([np.linalg.norm(np.asarray(x) - y) / np.linalg.norm(y) for x, y in pairs])


WIDEST = Shape(17, (500, 12), 512, 512, 101, True, 1, "float32", Tiling())
ONE_OF_EACH = Shape(1, (1,), 1, 1, 1, False, 1, "float32", Tiling())
WHOLE_TILES = Shape(128, (16, 16), 64, 64, 16, True, 3, "float32", Tiling())
SHAPES = [*map(random_shape, range(4)), *slow(*map(random_shape, range(4, 24)))]


@pytest.mark.parametrize("shape", [*SHAPES, *slow(WIDEST, WHOLE_TILES), ONE_OF_EACH])
def test_each_kernel_equals_the_plain_pass(shape):
    nets, inputs, dy = random_arrays(shape)
    right, (to_weights, to_inputs) = (
        numpy_outputs(shape, nets, inputs),
        plain_gradients(shape, nets, inputs, dy),
    )
    y, saved = calls.forward(shape, True, nets, inputs)
    assert_close(y, right, 2e-5)
    assert_close(calls.weight_gradient(shape, nets, inputs, saved, dy), to_weights, 1e-4)
    assert_close(calls.input_gradient(shape, 0, nets, inputs, dy)[1].sum(1), to_inputs, 2e-5)
    if shape.outputs == 1:
        skipped = shape.inputs - shape.parts[-1]
        y, slope = calls.input_gradient(shape, skipped, nets, inputs, None)
        assert_close((y, (slope * dy).sum(1)), (right, to_inputs[..., skipped:]), 2e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_the_epilogue_is_adamw_and_the_polyak_update(shape):
    (nets, inputs, dy), has_target = random_arrays(shape), shape.batch % 2
    mean, square, target = (random_arrays(shape, seed)[0] for seed in (1, 2, 3))
    square = jax.tree.map(lambda x: x**2 + 0.01, square)
    state = [nets, mean, square, target][: 3 + has_target]
    rate, decay, tau, first, second = 0.1, 0.2, 0.3, 1.5, 4.0
    numbers = np.float32([StepNumbers(rate, decay, tau, first, second, taken) for taken in (0, 1)])
    saved = calls.forward(shape, True, nets, inputs)[1]
    new = calls.step(shape, state, numbers, inputs, saved, dy)

    gradient = jax.tree.map(np.float64, plain_gradients(shape, nets, inputs, dy)[0])
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
    square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, square, gradient)
    direction = jax.tree.map(lambda m, v: first * m / (np.sqrt(second * v) + 1e-8), mean, square)
    weights = jax.tree.map(lambda w, d: w - rate * (d + decay * w), nets, direction)
    target = jax.tree.map(lambda t, w: t + tau * (w - t), target, weights)

    def member(tree, index):
        return jax.tree.map(lambda x: np.asarray(x)[index], tree)

    assert_same_bits(member(new, 0), member(state, 0))
    assert_close(member(new, 1), member([weights, mean, square, target][: len(state)], 1), 3e-5)


@pytest.mark.parametrize("operands", ["tf32", "bfloat16"])
@pytest.mark.parametrize("outputs", [1, *slow(20)])
def test_on_tensor_cores_the_gradients_are_right_to_rounding(operands, outputs):
    """Half of the units are far above zero and half far below, so that rounding flips no ReLU."""
    shape = Shape(70, (17, 6), 128, 80, outputs, False, 1, operands, Tiling())
    nets, inputs, dy = random_arrays(shape)
    for name, size in [("b1", 8), ("b2", 60)]:
        nets[0][name] = size * np.sign(nets[0][name])
    saved = calls.forward(shape, True, nets, inputs)[1]
    to_weights = calls.weight_gradient(shape, nets, inputs, saved, dy)
    to_inputs = calls.input_gradient(shape, 0, nets, inputs, dy)[1].sum(1)
    error = relative_error((to_weights, to_inputs), plain_gradients(shape, nets, inputs, dy))
    bits = {"tf32": 11, "bfloat16": 8}[operands]
    assert 2.0 ** -(bits + 3) < error < 2.0 ** -(bits - 2)


@pytest.mark.parametrize(("operands", "bits"), [("float32", 24), ("tf32", 11), ("bfloat16", 8)])
def test_operands_are_rounded_to_the_nearest_with_their_bits_over_float32s_range(operands, bits):
    """The network passes each input on as it is, so its output shows what became of that."""
    shape = Shape(64, (1,), 1, 1, 1, False, 1, operands, Tiling())
    one, zero = np.ones((MEMBERS, 1, 1), "f"), np.zeros((MEMBERS, 1), "f")
    nets = (dict(zip(LAYERS, [one, zero] * 3, strict=True)),)
    x = np.float32(10 ** np.random.default_rng(0).uniform(-30, 37, (MEMBERS, 64, 1)))
    fraction, exponent = np.frexp(np.float64(x))
    nearest = np.ldexp(np.round(np.ldexp(fraction, bits)), exponent - bits)
    np.testing.assert_array_equal(calls.forward(shape, False, nets, (x,))[0][:, 0], nearest)


@pytest.mark.parametrize(
    ("setting", "operands"),
    [
        (contextlib.nullcontext, "tf32"),
        (lambda: matmuls.multiplying_in("default"), "tf32"),
        (lambda: matmuls.multiplying_in("float32"), "float32"),
        (lambda: matmuls.multiplying_in("bfloat16"), "bfloat16"),
        (lambda: jax.default_matmul_precision("highest"), "float32"),
        (lambda: jax.default_matmul_precision("TF32_TF32_F32_X3"), "float32"),
    ],
)
def test_the_operands_follow_the_precision_that_was_asked_for(setting, operands):
    with setting():
        assert matmuls.gpu_operands() == operands


@pytest.mark.parametrize("operands", ["tf32", *slow("float32", "bfloat16")])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_a_nan_reaches_its_members_outputs_and_no_others(operands, layer_norm):
    shape = Shape(5, (3,), 9, 7, 2, layer_norm, 1, operands, Tiling())
    for name in ("W1", "b2", "W3"):
        nets, inputs, _ = random_arrays(shape)
        # The NaN that a card makes has every bit of its fraction set.
        nets[0][name].view(np.uint32).reshape(MEMBERS, -1)[1, 0] = 0x7FFFFFFF
        y = np.asarray(calls.forward(shape, False, nets, inputs)[0])
        assert np.isfinite(y[0]).all()
        assert np.isnan(y[1, 0, :, 0]).all()


def critic_and_arguments(atoms=None, hidden=(9, 7), observations=3):
    critic, rng = networks.Critic(hidden, True, atoms), np.random.default_rng(0)
    obs, action = (np.float32(rng.normal(size=(2, 3, n))) for n in (observations, 2))
    weights = jax.eval_shape(critic.init, jax.random.key(0), obs, action)
    return critic, (
        jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), weights),
        obs,
        action,
    )


def penalised(total):
    return lambda *args: (jax.grad(total, 2)(*args) ** 2).sum()


DERIVATIVES = {
    "all gradients": lambda total: jax.grad(total, (0, 1, 2)),
    "to the action": lambda total: jax.value_and_grad(total, 2),
    "to the observation": lambda total: jax.grad(total, 1),
    "forward mode": lambda total: lambda *args: jax.jvp(total, args, args),
    "of a gradient penalty": lambda total: jax.grad(penalised(total)),
    "hessian": lambda total: jax.hessian(total, 2),
    "through an inner vmap": lambda total: jax.grad(
        lambda *args: jax.vmap(total, (None, 0, 0))(*args).sum(), (0, 2)
    ),
    "through a checkpoint": lambda total: jax.grad(jax.checkpoint(total)),
}


@pytest.mark.parametrize("atoms", [None, *slow(4)])
@pytest.mark.parametrize("name", DERIVATIVES)
def test_any_derivative_equals_that_of_the_plain_network(name, atoms):
    critic, args = critic_and_arguments(atoms)

    def derivative(tiling):
        with perceptron.using(tiling), matmuls.multiplying_in("float32"):
            function = jax.jit(DERIVATIVES[name](lambda *x: jnp.sin(critic.apply(*x)).sum()))
            assert (primitive.NAME in str(function.trace(*args).jaxpr)) == bool(tiling)
            return function(*args)

    assert relative_error(derivative(Tiling()), derivative(None)) < 1e-4


def test_nested_vmaps_and_several_critics_share_one_launch(monkeypatch):
    (critic, (weights, obs, action)), grids = critic_and_arguments(), []
    each = [jax.tree.map(lambda x, n=n: x / n, weights) for n in (1, 2, 3)]
    run = launch.Launch.__call__
    monkeypatch.setattr(launch.Launch, "__call__", lambda x: grids.append(x) or run(x))

    def outputs(tiling):
        inner = jax.vmap(lambda *x: networks.apply_critics(critic, each, *x), (0, None))
        with perceptron.using(tiling), matmuls.multiplying_in("float32"):
            return jax.jit(jax.vmap(inner, (None, 0)))(obs, action)

    assert_close(outputs(Tiling()), outputs(None))
    assert [(len(x.inputs[1][0]), x.programs) for x in grids if len(x.inputs[1][0]) > 1] == [(4, 3)]


@pytest.mark.parametrize(
    ("hidden", "observations", "is_covered"),
    [
        ((512, 512), 510, True),
        ((513, 8), 3, False),
        ((8, 513), 3, False),
        ((8, 8), 511, False),
        ((8,), 3, False),
        ((8, 8, 8), 3, False),
    ],
)
def test_what_the_kernels_do_not_cover_is_left_to_xla(hidden, observations, is_covered):
    critic, args = critic_and_arguments(None, hidden, observations)
    with perceptron.using(Tiling()):
        assert (primitive.NAME in str(jax.make_jaxpr(critic.apply)(*args))) == is_covered


@pytest.mark.parametrize("name", LAYERS)
def test_an_array_of_another_shape_or_type_never_reaches_a_kernel(name):
    _, (weights, *inputs) = critic_and_arguments()
    layers = weights["params"]
    assert shapes.covered((layers, layers), inputs, True, "tf32", Tiling())
    for odd in (layers[name][:-1], np.float16(layers[name])):
        assert not shapes.covered((layers, layers | {name: odd}), inputs, True, "tf32", Tiling())
