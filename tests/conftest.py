import contextlib
import os
import signal
import tempfile

import jax
import pytest
import shape_checks

shape_checks.install("ddpg_jax")


def pytest_configure(config):
    """Most of the suite's time is compiling, so its processes share what they have compiled."""
    # Compiles take a third less time. The slow tier, and any run on a card, compile as users do.
    if config.option.markexpr == "not slow" and os.environ.get("JAX_PLATFORMS") != "cuda":
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if os.environ.get("JAX_PLATFORMS") != "cuda":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    for name, value in [
        ("jax_numpy_rank_promotion", "raise"),
        ("jax_numpy_dtype_promotion", "strict"),
    ]:
        os.environ[name.upper()] = value
        jax.config.update(name, value)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        config.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"
        jax.config.update("jax_compilation_cache_dir", folder.name)


@pytest.fixture(scope="session")
def without_nan_check():
    """JAX_DEBUG_NANS=1 turns it on. This reaches every thread, which `jax.debug_nans` would not."""

    @contextlib.contextmanager
    def turned_off():
        is_asked = jax.config.jax_debug_nans
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            patch.delenv("JAX_DEBUG_NANS", raising=False)
            stack.callback(jax.config.update, "jax_debug_nans", is_asked)
            jax.config.update("jax_debug_nans", False)
            yield

    return turned_off


@pytest.fixture(autouse=True)
def _nan_check(request, without_nan_check):
    is_marked = request.node.get_closest_marker("without_nan_check")
    with without_nan_check() if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path_factory, monkeypatch):
    """A command without --out writes under the working directory."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def count_compiles():
    """A context manager that yields a list, with an entry for each program XLA compiles in it."""

    @contextlib.contextmanager
    def counting():
        compiles = []

        def listen(event, _seconds, **details):
            if event.endswith("backend_compile_duration"):
                compiles.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield compiles
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return counting
