"""Flower's own aggregation rules in place of the weighted mean."""

import inspect
from typing import Any

from flwr.app import Message
from flwr.serverapp import strategy as flower

from fedproj.errors import FedprojError, get_first_line, suggest_choice
from fedproj.events import logger
from fedproj.federation.protocol.messages import decode_tensors, get_metrics
from fedproj.federation.server.flower_state import restore_state, store_state
from fedproj.settings import Settings
from fedproj.tensors import StateDict

_RULES = (
    "FedAdagrad",
    "FedAdam",
    "FedAvgM",
    "FedMedian",
    "FedTrimmedAvg",
    "FedYogi",
    "Krum",
    "MultiKrum",
)
MEAN_RULES = ("mean", "fedadagrad", "fedadam", "fedavgm", "fedyogi")
"""The rules that need only the mean of the updates."""
_ROBUST_RULES = ("krum", "multikrum", "fedtrimmedavg")
MIN_ROBUST_UPDATES = 3
"""Of two updates, neither can be identified as the outlier."""


def check_site_count(settings: Settings, site_count: int) -> None:
    """Refuse a robust rule that cannot reject an update when `site_count` sites train in a round."""
    if _needs_more_updates(settings, site_count):
        raise FedprojError(
            f"aggregation={settings.aggregation} needs at least {MIN_ROBUST_UPDATES} sites in a round to "
            f"reject an outlier, and this run has {site_count}"
        )


def _needs_more_updates(settings: Settings, update_count: int) -> bool:
    has_defaults = settings.aggregation in _ROBUST_RULES and not settings.aggregation_options
    return has_defaults and update_count < MIN_ROBUST_UPDATES


def _choose_default_options(name: str, update_count: int, given: dict[str, Any]) -> dict[str, Any]:
    """Replace those of Flower's defaults under which a rule equals the mean or another rule."""
    if name == "fedavgm":
        return {"server_momentum": 0.9}
    if name == "fedtrimmedavg":  # Flower trims int(beta * update_count) values from each end
        return {"beta": max(0.2, 1.01 / max(update_count, MIN_ROBUST_UPDATES))}
    if name == "multikrum":  # Blanchard et al. 2017: n >= 2 f + 3, and the n - f best updates are averaged
        malicious_count = given.get("num_malicious_nodes", max(0, (update_count - 3) // 2))
        selected_count = max(1, update_count - max(1, malicious_count))
        return {"num_malicious_nodes": malicious_count, "num_nodes_to_select": selected_count}
    return {}


def create_flower_rule(settings: Settings, update_count: int = MIN_ROBUST_UPDATES) -> Any:
    """Build the rule that `aggregation` names, with its `aggregation-options`, for `update_count` updates."""
    rule = getattr(flower, {name.lower(): name for name in _RULES}[settings.aggregation])
    accepted = inspect.signature(rule).parameters
    options: dict[str, Any] = {}
    for option in filter(None, settings.aggregation_options.split(",")):
        name, _, value = option.partition("=")
        name = name.strip().replace("-", "_")
        if name not in accepted:
            raise FedprojError(f"{rule.__name__} has no option {name!r}; {suggest_choice(name, accepted)}")
        try:
            options[name] = type(accepted[name].default)(value)
        except (TypeError, ValueError) as error:
            raise FedprojError(f"aggregation-options: {name}: {get_first_line(error)}") from error
    try:
        return rule(**_choose_default_options(settings.aggregation, update_count, options) | options)
    except ValueError as error:
        raise FedprojError(f"aggregation-options: {get_first_line(error)}") from error


def apply_flower_rule(
    settings: Settings, server_round: int, model: StateDict, replies: list[Message], memory: StateDict
) -> StateDict:
    """Run one round of the rule. Its moments are kept in `memory`, and reset in each task."""
    if _needs_more_updates(settings, len(replies)):
        logger.info(
            f"Only {len(replies)} sites trained in this round, so {settings.aggregation} rejects no outlier"
        )
    rule = create_flower_rule(settings, len(replies))
    restore_state(rule, server_round, model, memory)
    aggregated = decode_tensors(rule.aggregate_train(server_round, replies)[0])
    store_state(rule, model, memory)
    return aggregated


def compute_mean_loss(replies: list[Message]) -> float:
    """Average the losses in `replies`, weighted by their images."""
    metrics = [*map(get_metrics, replies)]
    return sum(each["loss"] * each["num-examples"] for each in metrics) / sum(
        each["num-examples"] for each in metrics
    )
