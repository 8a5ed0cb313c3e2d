"""A user's `vmap` in tiles, against JAX's own."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from toys import TINY, Slider, assert_close, assert_same_bits

import ddpg_jax as dj
from ddpg_jax.population.tiled_vmap import in_tiles, vmaps_over

TABLE = np.arange(3, dtype=np.float32)


def plain(x, key, shared):
    count = jax.lax.while_loop(lambda n: n < x, lambda n: n + 1, jnp.float32(0))
    keys = jax.random.key_data(jax.random.split(key))
    return {"y": x * shared + TABLE, "count": count, "keys": keys, "key": key, "fixed": shared}


def tiled(*args):
    return in_tiles(lambda x: plain(*x), args, 4, len(vmaps_over(args)))


@pytest.mark.parametrize("members", [0, 1, 4, 5, 11])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: jax.vmap(f, (0, 0, None)),
        lambda f: jax.jit(jax.vmap(jax.jit(f), (0, 0, None))),
        lambda f: jax.vmap(jax.vmap(f, (0, None, None)), (None, 0, None)),
        lambda f: jax.vmap(jax.jacfwd(lambda *args: f(*args)["y"]), (0, 0, None)),
    ],
    ids=["vmap", "jit", "nested", "jacfwd"],
)
def test_tiles_give_what_one_batch_gives(wrap, members):
    def outputs(function):
        result = wrap(function)(jnp.arange(members, dtype=jnp.float32), keys, TABLE + 2)
        leaves = jax.tree.leaves(result)
        return [jax.random.key_data(x) if x.dtype == keys.dtype else x for x in leaves]

    keys = jax.random.split(jax.random.key(0), members)
    assert_same_bits(outputs(tiled), outputs(plain))


@pytest.mark.parametrize(
    ("wrap", "count"),
    [
        (jax.jit, 0),
        (lambda f: jax.vmap(jax.jit(f)), 0),
        (lambda f: jax.jit(jax.vmap(f)), 1),
        (lambda f: jax.vmap(jax.jacfwd(f)), 1),
        (lambda f: jax.vmap(jax.vmap(f)), 2),
    ],
)
def test_vmaps_are_counted_up_to_the_nearest_jit(wrap, count):
    counts = []
    wrap(lambda x: counts.append(len(vmaps_over({"x": x, "fixed": 1}))) or x)(np.ones((2, 3)))
    assert counts == [count]


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap, lambda f: jax.vmap(jax.vmap(f))])
def test_checkify_sees_inside_and_no_tracer_leaks(wrap):
    def divided(x):
        return in_tiles(lambda y: 1 / y, x, 4, len(vmaps_over(x)))

    with jax.checking_leaks():
        error, _ = checkify.checkify(wrap(divided), checkify.div_checks)(jnp.eye(5))
    assert "division by zero" in error.get()


def test_every_tile_is_traced_under_the_settings_of_the_call():
    factor = jax.make_user_context(default_value=1)

    @jax.jit
    def scaled(x):
        with factor(3):
            return in_tiles(lambda y: factor.value * y, x, 4, 1)

    assert jax.vmap(scaled)(jnp.arange(9)).tolist() == [*range(0, 27, 3)]


def test_an_export_may_leave_the_number_of_members_open():
    doubled = jax.jit(jax.vmap(lambda x: in_tiles(lambda y: 2 * y, x, 4, 1)))
    members = jax.ShapeDtypeStruct(jax.export.symbolic_shape("members"), np.int32)
    assert jax.export.export(doubled)(members).call(jnp.arange(9)).tolist() == [*range(0, 18, 2)]


@pytest.mark.slow
def test_donated_states_go_on_in_place():
    def run(seed, state=None, steps=10**5):
        config = TINY.replace(steps=steps, buffer_size=10**5)
        return dj.train(Slider(), config, seed, state=state).state

    states = jax.eval_shape(jax.vmap(run), seeds := np.arange(200))
    further = jax.jit(jax.vmap(lambda *args: run(*args, 10**6)), donate_argnums=1)
    spare = further.lower(seeds, states).compile().memory_analysis().temp_size_in_bytes
    assert spare < states.agent.replay.rows.size


def test_a_mean_over_the_members_takes_in_all_of_them():
    def centred(x):
        return in_tiles(lambda y: y - jax.lax.pmean(y, "members"), x, 4, 1)

    assert jax.vmap(centred, axis_name="members")(jnp.arange(9.0)).tolist() == [*range(-4, 5)]


@pytest.mark.slow
def test_a_vmapped_run_takes_turns_and_holds_only_their_replay(monkeypatch):
    def run(seed):
        return dj.train(Slider(), TINY.replace(steps=80), seed)

    def long_run(seed):
        return dj.train(Slider(), TINY.replace(steps=10**6), seed).returns

    monkeypatch.setattr(sys.modules["ddpg_jax.train"], "tile_under_vmap", lambda _: 2)
    batch = jax.vmap(run)(np.arange(5))
    for seed in range(5):
        assert_close(jax.tree.map(lambda x, i=seed: x[i], batch), run(seed))
    program = jax.jit(jax.vmap(long_run)).lower(np.arange(40)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 5 * 28 * 10**6
