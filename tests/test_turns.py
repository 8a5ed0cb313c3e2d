"""A user's `vmap` in tiles, against JAX's own."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import TINY, Slider, assert_close, assert_same_bits

import ddpg_jax as dj
from ddpg_jax.populations.turns import in_tiles

TABLE = np.arange(3, dtype=np.float32)


def plain(x, key, shared):
    count = jax.lax.while_loop(lambda n: n < x, lambda n: n + 1, jnp.float32(0))
    keys = jax.random.key_data(jax.random.split(key))
    return {"y": x * shared + TABLE, "count": count, "keys": keys, "key": key, "fixed": shared}


def tiled(*args):
    return in_tiles(lambda: plain(*args), 4)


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


def test_a_mean_over_the_members_takes_in_all_of_them():
    def centred(x):
        return in_tiles(lambda: x - jax.lax.pmean(x, "members"), 4)

    assert jax.vmap(centred, axis_name="members")(jnp.arange(9.0)).tolist() == [*range(-4, 5)]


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
