"""Each test fails if JAX changes something undocumented that the package relies on."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

from ddpg_jax.backends import jax_internals, programs


def test_dead_code_is_dropped_with_the_inputs_that_only_it_reads():
    jaxpr = jax.make_jaxpr(lambda x, y, _: (jnp.sin(x), jnp.cos(y)))(1.0, 2.0, 3.0).jaxpr
    kept, is_read = jax_internals.without_dead_code(jaxpr, [False, True])
    assert is_read == [False, True, False]
    assert [equation.primitive.name for equation in kept.eqns] == ["cos"]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: jax.vmap(f, None, 0, None, 2)])
def test_each_transformation_is_noticed(transform):
    noticed = []
    transform(lambda x: noticed.append(jax_internals.is_under_transformation()) or x)(1.0)
    assert noticed == [True]
    assert not jax_internals.is_under_transformation()


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="It is the CPU's compiler that heeds it."
)
def test_xla_runs_a_tagged_call_as_one_kernel():
    def kernels(tuned):
        def several(arrays):
            return programs.one_kernel(lambda each: [2 * x + 1 for x in each], arrays)

        lowered = programs.jit(several, tuned).lower([jnp.ones(n) for n in (3, 5, 7)])
        entry = lowered.compile().as_text().partition("ENTRY")[2]
        return entry.count(" fusion("), entry.count(" call(")

    assert kernels(tuned=False) == (3, 0)
    assert kernels(tuned=True) == (0, 1)


def test_a_slurm_step_is_detected(monkeypatch):
    step = {
        "JOB_ID": "1",
        "STEP_NODELIST": "node[3-4]",
        "NTASKS": "4",
        "PROCID": "3",
        "LOCALID": "1",
    }
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    job = jax_internals.detected_cluster()
    assert (job.get_process_count(), job.get_process_id(), job.get_local_process_id()) == (4, 3, 1)
    assert job.get_coordinator_address(1, "7000") == "node3:7000"


def test_the_distributed_state_has_the_ranks_the_address_and_a_key_value_store():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = f"""
import jax
from ddpg_jax.backends.jax_internals import distributed_state
jax.distributed.initialize({address!r}, 1, 0, coordinator_bind_address={address!r})
state = distributed_state()
state.client.key_value_set("key", "value")
print(state.process_id, state.num_processes, state.coordinator_address)
print(state.client.blocking_key_value_get("key", 1000))
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said.split()[-4:] == ["0", "1", address, "value"]


@pytest.mark.slow
def test_the_package_imports_without_any_of_them():
    script = """
import sys
import chex, flax.linen, jax, jax.extend.core, jax.interpreters.partial_eval, optax
del jax.interpreters.partial_eval.dce_jaxpr, jax.extend.core.get_opaque_trace_state
del jax._src.clusters, jax._src.distributed
for name in ("experimental.xla_metadata", "_src.clusters", "_src.distributed"):
    sys.modules[f"jax.{name}"] = None
import ddpg_jax, ddpg_jax.cli, ddpg_jax.envs.physics, ddpg_jax.sweeps.sweep
print(ddpg_jax.Config().gamma)
"""
    assert 0 < float(subprocess.check_output([sys.executable, "-c", script])) < 1


def test_no_thread_searches_anothers_cache_of_calls():
    """jaxlib crashes if one thread adds to it while another is inside an `__eq__`."""
    compared = set()

    @jax.tree_util.register_static
    class Static:
        def __init__(self, name):
            self.name = name

        def __hash__(self):
            return 0

        def __eq__(self, other):
            compared.add(self.name + other.name)
            return True

    program = jax_internals.PerThread(jax.jit(lambda _, x: x + 1).lower(Static(""), 1).compile())
    for name in "ab":
        with ThreadPoolExecutor(1) as pool:
            assert list(pool.map(program, [Static(name), Static(name)], [1, 2])) == [2, 3]
    assert compared & {"aa", "ab", "ba", "bb"} == {"aa", "bb"}
