"""Write the table of defaults in pyproject.toml, and docs/settings.md, from the settings' definitions."""

import json
import typing
from pathlib import Path

import tomli_w
from pydantic.fields import FieldInfo

from fedproj.federation.strategy import Strategy
from fedproj.plugins import list_plugins, load_plugin
from fedproj.settings import Settings, Trait

ROOT = Path(__file__).resolve().parents[1]
_TABLE = "[tool.flwr.app.config]\n"
_LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<", "multiple_of": "multiple of"}
_CONDITIONS = {
    "ProjectionSettings": " `moments` and `moments-personal` use them when they tune prompts.",
    "SolvedHeadSettings": " `tppr` uses them with `solved-head`.",
    "NoiseSettings": " `tppr` uses it with `solved-head`.",
}
_INTRODUCTION = """# Settings

Give settings as `fedproj run key=value`, in a TOML file with `-c`, or as
`flwr run . --run-config "key=value"`, where strings need quotes. Paths are relative to the
server's working directory.

A default marked * is `"auto"` in Flower's table: a [strategy may have its own](#defaults-of-each-strategy).

A setting that the chosen strategy and adapters do not use is an error, unless it has its default. In a
TOML file, a section holds the settings for the strategies that it names, so one file can serve several:

```toml
rounds = 10

["tppr,lander"]
synthesis-steps = 40
```

This page is written by `python docs/generate.py`.
"""


def render_pyproject() -> str:
    """Return pyproject.toml with its last table brought up to date."""
    head = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition(_TABLE)[0]
    return head + _TABLE + tomli_w.dumps(Settings.get_flower_defaults())


def render_reference() -> str:
    """Return the reference page."""
    lines = [_INTRODUCTION]
    strategies = {
        name: load_plugin("strategies", name, Strategy) for name in list_plugins([ROOT / "strategies"])
    }
    for group in reversed(Settings.__bases__):
        lines.append(f"## {group.__doc__}\n")
        if users := [f"`{name}`" for name, each in strategies.items() if group in each.setting_groups]:
            lines.append(f"Used by {', '.join(users)}.{_CONDITIONS.get(group.__name__, '')}\n")
        lines += ["| Setting | Default | Range | Meaning |", "|---|---|---|---|"]
        lines += [*map(_format_row, group.model_fields.values()), ""]  # type: ignore[attr-defined]
    lines += ["## Defaults of each strategy\n", "| Strategy | Its own defaults |", "|---|---|"]
    for name, strategy in strategies.items():
        own = strategy.defaults
        lines.append(f"| `{name}` | {', '.join(f'`{k}={_format_value(v)}`' for k, v in own.items())} |")
    return "\n".join(lines) + "\n"


def _format_row(field: FieldInfo) -> str:
    choices = [f"`{choice}`" for choice in typing.get_args(field.annotation)]
    limits = [
        f"{sign} {getattr(rule, key):,}"
        for rule in field.metadata
        for key, sign in _LIMITS.items()
        if hasattr(rule, key)
    ]
    default = "" if field.default == "" else f"`{_format_value(field.default)}`"
    mark = " *" if field.alias in Settings.list_keys(Trait.AUTO) else ""
    return f"| `{field.alias}` | {default}{mark} | {', '.join(choices + limits)} | {field.description} |"


def _format_value(value: object) -> str:
    return json.dumps(value).strip('"')


if __name__ == "__main__":
    (ROOT / "pyproject.toml").write_text(render_pyproject(), encoding="utf-8")
    (ROOT / "docs" / "settings.md").write_text(render_reference(), encoding="utf-8")
