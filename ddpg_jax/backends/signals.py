"""Deferring Ctrl-C and SIGTERM until work is saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

# A second signal that comes this long after the first ends the process.
PATIENCE_SECONDS = 10.0
# No wait is longer than this, since a signal that reaches another thread does not end it.
WAKE_SECONDS = 0.25


@contextlib.contextmanager
def deferred(on_signal: Callable[[], None]) -> Iterator[None]:
    """Defers SIGINT and SIGTERM to the end of the block, and calls `on_signal` when one arrives.

    A quick repeat is ignored, since launchers often forward a signal that their child has had. A
    later one ends the process, as nothing else can end a thread whose simulator hangs.
    """
    received: list[int] = []
    times: list[float] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        times.append(time.monotonic())
        if times[-1] - times[0] > PATIENCE_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        on_signal()

    with handling(handle, signal.SIGINT, signal.SIGTERM):
        yield
    if received:
        signal.raise_signal(received[0])
        # The user's own handler has returned, or this is process 1, which no default signal ends.
        raise SystemExit(128 + received[0])


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers Ctrl-C to the end of the block, which must be brief."""
    received: list[int] = []
    try:
        with handling(lambda number, _: received.append(number), signal.SIGINT):
            yield
    finally:
        if received:
            signal.raise_signal(signal.SIGINT)


class Terminated(BaseException):
    """Raised on SIGTERM, as `KeyboardInterrupt` is on Ctrl-C."""


def terminating_by_exception() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which SIGTERM raises `Terminated`."""

    def handle(*_: object) -> None:
        raise Terminated

    return handling(handle, signal.SIGTERM)


@contextlib.contextmanager
def handling(handler: Callable[..., object] | signal.Handlers, *numbers: int) -> Iterator[None]:
    """Installs a handler for these signals during the block, if this is the main thread.

    A signal that is being ignored stays ignored.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, handler)
        for number in numbers
        # None is a handler that Python did not install, and could not put back.
        if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
