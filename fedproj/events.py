"""The server's standard output: log lines for the user, and one structured event for the launcher.

Flower streams that output, mixed with its own log, so each of our lines has a prefix.
"""

import json
import logging
from typing import Any

from pydantic import BaseModel

LOG_PREFIX, EVENT_PREFIX = "[fedproj] ", "[fedproj-event] "


class RunEnded(BaseModel):
    """The outcome of a run: an error, or the output directory."""

    error: str | None = None
    output_directory: str = ""
    results: dict[str, Any] | None = None
    """The contents of `results.json`, in a deployment, where the launcher may be on another machine."""


class _StdoutHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(LOG_PREFIX + escape_text(record.getMessage()), flush=True)


logger = logging.getLogger("fedproj")
logger.setLevel(logging.INFO)
logger.addHandler(_StdoutHandler())
logger.propagate = False


def emit_event(event: RunEnded) -> None:
    """Print `event` as one line of ASCII JSON."""
    print(EVENT_PREFIX + json.dumps(event.model_dump(exclude_defaults=True)), flush=True)


def parse_line(line: str) -> RunEnded | str | None:
    """Return the event or the log message in a line of Flower's stream, or None for any other line."""
    head, is_log_line, message = line.partition(LOG_PREFIX)
    if EVENT_PREFIX in head:
        return RunEnded(**json.loads(line.partition(EVENT_PREFIX)[2]))
    return message if is_log_line else None


def escape_text(text: str) -> str:
    """Escape the characters that a terminal would interpret instead of displaying."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_duration(seconds: float) -> str:
    """Format `seconds` with its two largest units."""
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
