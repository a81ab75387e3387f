"""The thread that finishes a save, even in a script that ends without waiting for it."""

import concurrent.futures.thread  # noqa: F401  # exit hooks run last first, so its own must be registered before ours
import contextlib
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator

_SAVES: "weakref.WeakSet[Background]" = weakref.WeakSet()


class Background:
    """The rest of a save, on a thread of its own."""

    def __init__(self, step: int, work: Callable[[], None], cleanup: contextlib.ExitStack) -> None:
        self.step = step
        # Ctrl-C during `Thread.join` can make a running thread look finished.
        self.done = threading.Event()
        self._error: BaseException | None = None
        _SAVES.add(self)
        threading.Thread(target=self._run, args=(work, cleanup), name=f"optaxext-save-{step}").start()

    def is_alive(self) -> bool:
        return not self.done.is_set()

    def take_error(self) -> BaseException | None:
        error, self._error = self._error, None
        return error

    def _run(self, work: Callable[[], None], cleanup: contextlib.ExitStack) -> None:
        try:
            with cleanup:
                work()
        except BaseException as error:
            self._error = error
        finally:
            self.done.set()


class Pulse:
    """Calls `beat` at intervals, until it is stopped."""

    def __init__(self, beat: Callable[[], None], seconds: float, *, at_once: bool = True) -> None:
        def run() -> None:
            while not self._stopped.wait(seconds):
                beat()

        if at_once:
            beat()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=run, name="optaxext-pulse", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Holds back one Ctrl-C until the block ends: a save that is cut off while starting is lost."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held = []

    def hold(*_: object) -> None:
        held.append(True)
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            signal.raise_signal(signal.SIGINT)


def _finish_at_exit() -> None:
    for save in list(_SAVES):
        save.done.wait()
        if (error := save.take_error()) is not None:
            warnings.warn(f"Step {save.step} was not saved: {error}", stacklevel=1)


# `atexit` is too late for a script that forgets to close: by then Python has shut the thread pools that clients use.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
