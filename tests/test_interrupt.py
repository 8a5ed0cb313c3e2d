"""Ctrl-C in `train` keeps the run so far, which then goes on to the same bits."""

import signal
import threading

import jax
import pytest
from host_toys import Walk
from toys import TINY, Slider, assert_same_bits

import ddpg_jax as dj
from ddpg_jax.population import device_wave


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def assert_goes_on(interrupt, env, config):
    whole = dj.train(env, config, 0)
    assert 0 < interrupt.state.steps < config.steps
    assert interrupt.policy([0.0, 0.0]).shape == (1,)
    done = whole.steps <= interrupt.state.steps
    assert [row["return"] for row in interrupt.evaluations] == whole.returns[done].tolist()
    assert_same_bits(dj.train(env, config, 0, state=interrupt.state).state, whole.state)


@pytest.mark.slow
def test_ctrl_c_while_a_chunk_holds_the_state_waits_for_that_chunk(monkeypatch):
    def interval_table(schedule, first, stops, end, table=device_wave.interval_table):
        if first == TINY.warmup_steps // TINY.num_envs:
            ctrl_c()
        return table(schedule, first, stops, end)

    monkeypatch.setattr(
        device_wave.ChunkPlanner, "next_chunk", lambda _, __, first, ___: ([], first + 5)
    )
    monkeypatch.setattr(device_wave, "interval_table", interval_table)
    with pytest.raises(KeyboardInterrupt) as caught:
        dj.train(Slider(), TINY, 0)
    monkeypatch.undo()
    assert caught.value.state.steps == TINY.warmup_steps + 5 * TINY.num_envs
    assert_goes_on(caught.value, Slider(), TINY)


@pytest.mark.slow
def test_ctrl_c_in_a_callback_keeps_that_evaluation():
    def interrupt(row):
        if row["step"]:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        dj.train(Slider(), TINY, 0, callback=interrupt)
    assert [row["step"] for row in caught.value.evaluations] == [0, 200]
    assert_goes_on(caught.value, Slider(), TINY)


@pytest.mark.slow
def test_ctrl_c_ends_a_run_that_would_take_days_and_spares_the_given_state():
    config = TINY.replace(buffer_size=400)
    first = dj.train(Slider(), config, 0).state
    before = jax.device_get(first)
    dj.train(Slider(), config.replace(steps=800), 0, state=first)  # Compiles.
    threading.Timer(0.5, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        dj.train(Slider(), config.replace(steps=8 * 10**9), 0, state=first)
    assert_same_bits(first, before)
    further = config.replace(steps=caught.value.state.steps + 40)
    continued = dj.train(Slider(), further, 0, state=caught.value.state)
    assert_same_bits(continued.state, dj.train(Slider(), further, 0).state)


@pytest.mark.slow
def test_ctrl_c_keeps_a_run_on_a_host_environment():
    steps, is_handled = [], threading.Event()

    class Interrupting(Walk):
        def step(self, action):
            steps.append(action)
            if len(steps) == 150:
                ctrl_c()
                assert is_handled.wait(4)
            return super().step(action)

    def handle(*args):
        is_handled.set()
        signal.default_int_handler(*args)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            dj.train(Interrupting, TINY, 0)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_goes_on(caught.value, Walk, TINY)


def test_ctrl_c_before_training_has_nothing_to_keep():
    with pytest.raises(KeyboardInterrupt) as caught:
        dj.train(Slider(), TINY.replace(metrics=lambda *_: signal.raise_signal(signal.SIGINT)), 0)
    assert (caught.value.state, caught.value.policy, caught.value.evaluations) == (None, None, [])


@pytest.mark.parametrize("env", [Slider(), Walk])
@pytest.mark.slow
def test_a_run_that_is_stopped_at_its_last_step_goes_on_to_its_result(env):
    def interrupt(row):
        if row["step"] == TINY.steps:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stopped:
        dj.train(env, TINY, 0, callback=interrupt)
    result = dj.train(env, TINY, 0, state=stopped.value.state)
    assert_same_bits(result.policy, stopped.value.policy)
    assert result.steps.tolist() == [TINY.steps]
    assert result.returns[-1] == pytest.approx(stopped.value.evaluations[-1]["return"], rel=1e-4)
