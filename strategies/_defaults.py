"""Defaults that several strategies share."""

from typing import Any

SHALLOW_PROMPT_DEFAULTS: dict[str, Any] = {
    "adapter": "input-prompts",
    "prompts": 10,
    "head-lr": 25,
    "lr-schedule": "constant",
}
