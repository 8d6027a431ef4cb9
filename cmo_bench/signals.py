"""Handle SIGTERM like Ctrl-C, so that a terminated run saves its last finished epoch."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def interrupt_on_sigterm(is_terminated: threading.Event | None = None) -> Iterator[None]:
    """On the first SIGTERM, set `is_terminated` and raise `KeyboardInterrupt`. Later ones would abort the save."""
    event = is_terminated or threading.Event()

    def raise_interrupt(*_: object) -> None:
        if not event.is_set():
            event.set()
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it can set a handler
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, raise_interrupt))
        yield
