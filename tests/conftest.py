import contextlib

import jax
import pytest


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
