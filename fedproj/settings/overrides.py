"""The settings from a command line, a TOML file and an app's pyproject.toml, checked before a run starts."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import TypeAdapter, ValidationError

from fedproj.errors import FedprojError, suggest_choice
from fedproj.plugins import BUILT_IN_APP, check_plugin_name, list_plugins
from fedproj.settings import AUTO, Settings
from fedproj.settings.resolution import drop_auto_values


def read_declared_settings(app_directory: Path) -> dict[str, Any]:
    """Return an app's table of defaults, or the built-in one if it has no pyproject.toml."""
    if not (path := app_directory / "pyproject.toml").exists():
        return Settings.get_flower_defaults()
    try:
        return _read_toml(path)["tool"]["flwr"]["app"]["config"]
    except KeyError:
        raise FedprojError(f"{path} has no [tool.flwr.app.config]") from None


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `key=value` arguments. Values need no quotes."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise FedprojError(f"expected key=value, but found {assignment!r}")
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        values[key] = value[1:-1] if is_quoted else value
    return values


def read_settings_file(
    file: Path | None, overrides: Mapping[str, Any], app_directory: Path = BUILT_IN_APP
) -> dict[str, Any]:
    """Merge the keys of `file`, its sections for the chosen strategy, and `overrides`, in that order."""
    content = _read_toml(file) if file else {}
    sections = {key: content.pop(key) for key, value in [*content.items()] if isinstance(value, dict)}
    strategy = (content | dict(overrides)).get("strategy") or read_declared_settings(app_directory).get(
        "strategy"
    )
    for heading, values in sections.items():
        names = [name.strip() for name in heading.split(",")]
        for name in names:
            check_strategy_name(name, app_directory)
        if strategy in names:
            content |= values
    return content | dict(overrides)


def check_strategy_name(name: str, app_directory: Path) -> None:
    """Refuse a strategy that is neither in the app nor built in."""
    known_names = list_plugins([app_directory / "strategies", BUILT_IN_APP / "strategies"])
    check_plugin_name("strategies", name, known_names)


def convert_values(values: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """Check that the app has `declared` each key of `values`, and convert each value to its type."""
    built_in_defaults = Settings.get_flower_defaults()
    for key in values:
        if key not in declared and key in built_in_defaults:
            raise FedprojError(
                f"this app does not declare {key!r}: add "
                f"{tomli_w.dumps({key: built_in_defaults[key]}).strip()} "
                "to [tool.flwr.app.config] in its pyproject.toml"
            )
        if key not in declared:
            raise FedprojError(f"{key!r} is not a setting; {suggest_choice(key, declared)}")
    # A TOML file or Python may give a list where the command line has commas.
    converted = {
        key: ",".join(map(str, each)) if isinstance(each, list | tuple) else each
        for key, each in values.items()
    }
    given = drop_auto_values(converted)
    validated = Settings.from_table(drop_auto_values(declared) | given).to_table()
    for key, value in given.items():
        if key in built_in_defaults:
            converted[key] = validated[key]
        elif declared[key] != AUTO:  # a plug-in's setting, whose range the server checks
            try:
                converted[key] = TypeAdapter(type(declared[key])).validate_python(value)
            except ValidationError as error:
                raise FedprojError(f"{key}={value} is not valid: {error.errors()[0]['msg']}") from None
    return converted


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedprojError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise FedprojError(f"{path} is not TOML in UTF-8: {error}") from error
