"""The protections that a run has, given its strategy and settings."""

from flwr.serverapp import strategy as flower

from fedproj.errors import FedprojError
from fedproj.federation.server.aggregation import MEAN_RULES
from fedproj.federation.strategy import Strategy
from fedproj.model.backbone import Backbone
from fedproj.results.run_results import Privacy
from fedproj.settings import Settings

_AVERAGING_STRATEGIES = (
    flower.FedAvg,
    flower.FedAvgM,
    flower.FedAdam,
    flower.FedAdagrad,
    flower.FedYogi,
    flower.FedProx,
)


def find_clear_update_reason(strategy: Strategy, round_strategy: flower.Strategy) -> str | None:
    """Say why the server must see each site's update, or return None if their mean suffices."""
    settings = strategy.settings
    if not settings.secure_aggregation:
        return "secure-aggregation=false turns the masks off"
    if round_strategy is not strategy:
        return (
            None
            if type(round_strategy) in _AVERAGING_STRATEGIES
            else f"{type(round_strategy).__name__} needs them"
        )
    if any(
        getattr(type(strategy), name) is not getattr(Strategy, name)
        for name in ("aggregate", "aggregate_train")
    ):
        return f"{settings.strategy} needs them"
    return None if settings.aggregation in MEAN_RULES else f"aggregation={settings.aggregation} needs them"


def check_epsilon(strategy_type: type[Strategy], settings: Settings, backbone: Backbone) -> None:
    """Refuse `epsilon` where the run would release something that is not accounted for."""
    layout = strategy_type.layout(settings)
    if not vars(strategy_type).get("supports_epsilon"):
        problem = (
            f"{settings.strategy} does not support it; moments, linear-probe, fedavg, fedvpt and "
            "fedvpt-deep do"
        )
    elif layout.personal:
        problem = "the scores of a personal head depend on the exact training images"
    elif settings.folds:
        problem = "each of the folds would spend the budget again"
    elif backbone.batch_norms and "backbone" in layout.parts:
        problem = "adapter=full would send BatchNorm's statistics without noise"
    else:
        return
    raise FedprojError(f"epsilon={settings.epsilon:g} is not possible: {problem}")


def describe_privacy(settings: Settings, used_keys: set[str], parent: Privacy, is_simulated: bool) -> Privacy:
    """Return a run's `privacy` results. Its budget adds to that of the run that it continues."""
    noise = settings.statistics_noise if "statistics-noise" in used_keys else 0
    return Privacy(
        secure_aggregation=settings.secure_aggregation,
        statistics_noise=noise,
        noise_source="secret"
        if settings.epsilon or (noise and not is_simulated)
        else "seed"
        if noise
        else None,
        epsilon=settings.epsilon + (parent.epsilon or 0) if settings.epsilon else None,
        delta=settings.delta + (parent.delta or 0) if settings.epsilon else None,
    )
