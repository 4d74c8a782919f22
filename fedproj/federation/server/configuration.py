"""The selection of a run's strategy and settings, and the refusal of settings that it does not use."""

from collections.abc import Mapping
from typing import Any

from fedproj.errors import FedprojError, format_names
from fedproj.federation.server.aggregation import create_flower_rule
from fedproj.federation.strategy import Strategy
from fedproj.model.adapters import get_adapter, get_adapter_of_part
from fedproj.model.heads import is_head
from fedproj.plugins import get_search_path, load_plugin
from fedproj.settings import Settings
from fedproj.settings.fields import MethodSettings
from fedproj.settings.overrides import read_declared_settings
from fedproj.settings.resolution import resolve_settings
from fedproj.settings.training import AggregationSettings, OptimizerSettings


def configure_strategy(given: Mapping[str, Any]) -> tuple[type[Strategy], Settings]:
    """Load the strategy that `given` names, and complete its settings with its and its adapters' defaults."""
    strategy_type = load_plugin("strategies", Settings.from_table(given).strategy, Strategy)
    settings_type, defaults = strategy_type.settings_type, strategy_type.get_defaults(given)
    settings = settings_type.from_table({**defaults, **given})
    adapters, default_names = (
        [*map(get_adapter, settings.list_adapters())],
        Settings.from_table(defaults).list_adapters(),
    )
    if adapters and ("lr" not in defaults or [adapters[0].name] != default_names[:1]):
        defaults = defaults | {"lr": adapters[0].default_lr}
    keys = {*settings_type.list_keys(), *(key for adapter in adapters for key in adapter.setting_keys)}
    values = {key: value for key, value in {**defaults, **given}.items() if key in keys}
    settings = resolve_settings(values, settings_type)

    layout_names = [get_adapter_of_part(part).name for part in strategy_type.layout(settings).adapter_parts]
    if settings.rounds and {*layout_names} != {*settings.list_adapters()}:
        actual = ",".join(layout_names) or "none"
        if "adapter" in given:
            raise FedprojError(
                f"strategy={settings.strategy} always has adapter={actual}, not {settings.adapter}"
            )
        settings = settings.model_copy(update={"adapter": actual})
    if settings.aggregation != "mean":
        create_flower_rule(settings)
    return strategy_type, settings


def list_used_keys(strategy_type: type[Strategy], settings: Settings) -> set[str]:
    """List the settings that affect a run of `strategy_type` with `settings`."""
    layout = strategy_type.layout(settings)
    optional_groups = [group for group in Settings.__mro__ if MethodSettings in group.__bases__]
    averages = (
        strategy_type.aggregate is Strategy.aggregate
        and strategy_type.create_round_strategy is Strategy.create_round_strategy
    )
    if not (averages and strategy_type.weights_by_images) or (settings.rounds and not layout.shared):
        optional_groups.append(AggregationSettings)
    if settings.rounds and settings.head_lr and not layout.adapter_parts:
        optional_groups.append(OptimizerSettings)
    keys = {*settings.to_table()} - {key for group in optional_groups for key in group.list_keys()}  # type: ignore[attr-defined]
    if settings.head == "personal" and not any(map(is_head, layout.personal)):
        keys.remove("head")
    keys.update(key for group in strategy_type.get_setting_groups(settings) for key in group.list_keys())
    keys.update(key for name in settings.list_adapters() for key in get_adapter(name).setting_keys)
    keys -= {"min-class-images", "statistics-noise"} if settings.epsilon else {"delta"}
    if not (settings.epsilon and settings.rounds):
        keys.remove("clip-norm")
    return keys | {*strategy_type.defaults}


def check_unused_settings(
    given: Mapping[str, Any], strategy_type: type[Strategy], settings: Settings, stored: Mapping[str, Any]
) -> None:
    """Refuse an unused setting, unless it has its default or its value in the `stored` run's settings."""
    table, used_keys = {**given, **settings.to_table()}, list_used_keys(strategy_type, settings)
    accepted = (
        Settings().to_table(),
        read_declared_settings(get_search_path("strategies")[0].parent),
        stored,
    )
    if unused := [
        f"{key}={given[key]}"
        for key in given
        if key not in used_keys and all(each.get(key) != table[key] for each in accepted)
    ]:
        raise FedprojError(
            f"strategy={settings.strategy} with adapter={settings.adapter} does not use "
            f"{format_names(unused, limit=20)}: leave {'it' if len(unused) == 1 else 'them'} out"
        )
