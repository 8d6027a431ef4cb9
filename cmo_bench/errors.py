"""Errors that the user can fix. The command line prints their message without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT
TERMINATED_EXIT_STATUS = 143  # 128 + SIGTERM
NAN_LOSS_MESSAGE = "The loss became NaN"  # starts the error by which `search` recognizes a diverged run


class UserError(ValueError):
    """Invalid input or environment. The message names the cause, the value and the remedy."""


class MissingDataError(UserError):
    """The dataset files do not exist. `plan` and `--list` continue without them."""


class RunBusyError(UserError):
    """Another process holds the run's lock."""


class SoftLockError(UserError):
    """A lock file exists on a file system without flock, so its owner may be alive or dead."""


def format_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `unknown_name`, or else lists `valid_names`."""
    names = list(valid_names)
    matches = difflib.get_close_matches(unknown_name.lower(), names, n=1, cutoff=0.5)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from {format_truncated_list(names, 15)}."


def format_truncated_list(names: Sequence[object], limit: int = 3) -> str:
    """Join the first `limit` names, and append the count of the remaining ones."""
    prefix = ", ".join(map(str, names[:limit]))
    return prefix if len(names) <= limit else f"{prefix} and {len(names) - limit:,} more"


def format_error_summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
