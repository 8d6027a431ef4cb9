"""A command's streams and exit status. Results go to standard output; logs and errors go to standard error."""

import contextlib
import gc
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator

from cmo_bench.errors import INTERRUPTED_EXIT_STATUS, TERMINATED_EXIT_STATUS, UserError
from cmo_bench.logging_setup import log_to_console
from cmo_bench.signals import interrupt_on_sigterm

FULL_COLLECTION_THRESHOLD = 100  # Python's default is 10


@contextlib.contextmanager
def _defer_full_collections() -> Iterator[None]:
    """Collect the oldest generation less often. Importing torch otherwise traverses the growing heap repeatedly."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], FULL_COLLECTION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def _set_passive_wait_policy() -> Iterator[None]:
    """Make idle OpenMP threads sleep, since spinning starves other processes. torch reads this on import."""
    with contextlib.ExitStack() as stack:
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
            stack.callback(os.environ.pop, "OMP_WAIT_POLICY", None)
        yield


@contextlib.contextmanager
def _configure_stdout() -> Iterator[None]:
    """Escape what a terminal cannot encode. A pipe or file gets UTF-8, and file names keep their bytes."""
    with contextlib.ExitStack() as stack:
        if isinstance(stdout := sys.stdout, io.TextIOWrapper):
            stack.callback(stdout.reconfigure, encoding=stdout.encoding, errors=stdout.errors)
            if stdout.isatty():
                stdout.reconfigure(errors="backslashreplace")
            else:
                stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        yield


def run_with_error_handling(command: Callable[[list[str]], int], argv: list[str]) -> int:
    """Run a command and return its exit status."""
    is_terminated = threading.Event()
    try:
        with (
            interrupt_on_sigterm(is_terminated),
            log_to_console(),
            _set_passive_wait_policy(),
            _configure_stdout(),
            _defer_full_collections(),
        ):
            return command(argv)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:  # the reader, such as head, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""), file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        print(f"\nInterrupted. {interrupt}".rstrip(), file=sys.stderr)
        return TERMINATED_EXIT_STATUS if is_terminated.is_set() else INTERRUPTED_EXIT_STATUS
    return 1
