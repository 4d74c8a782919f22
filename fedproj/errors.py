"""The exception for invalid user input, and helpers that format its messages."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class FedprojError(Exception):
    """Invalid input, or a failure that the user can correct. It is shown as one line, without a traceback.

    `detail` is the part of the message that names image files. It never leaves a real site, and is not
    written to a run's results.
    """

    def __init__(self, summary: str = "", detail: str = "") -> None:
        super().__init__(summary, detail)
        self.summary, self.detail = summary, detail

    def __str__(self) -> str:
        return f"{self.summary}. {self.detail}" if self.detail else self.summary


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if it has no message."""
    lines = (error.summary if isinstance(error, FedprojError) else str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def describe_exception(error: BaseException) -> str:
    """Return the type, source location and message of an unexpected exception in one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {get_first_line(error)}"


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Name the choice that is most similar to `word`."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"the nearest is {nearest[0]!r}" if nearest else "there are none"


def format_names(names: Iterable[str], limit: int = 5) -> str:
    """Quote the first `limit` names and count the remainder."""
    quoted = [repr(name) for name in names]
    remainder = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + remainder
