"""The closed-form head under `epsilon`. The features are frozen, and every sum is noisy."""

import math

import torch
import torch.nn.functional as F

from fedproj.federation.strategy import Cohort, Strategy
from fedproj.methods.moments import unpack_triangle
from fedproj.methods.private_moments import CENTRE_SHARE, Deviations, estimate_centre, solve_private_head
from fedproj.privacy.noise import get_share_deviation
from fedproj.tensors import StateDict, add_prefix, strip_prefix


def add_private_task(strategy: Strategy) -> None:
    """Add the task's noisy sums to those in the strategy's memory, and solve the head."""
    memory, federation, class_count = strategy.memory, strategy.federation, strategy.task.class_count
    statistics, readout = (
        strip_prefix("private", memory),
        strategy.backbone.select_readout(strategy.settings.readout_layers),
    )
    deviation = strategy.settings.get_budget().training_deviation
    cohort = Cohort.require_all_sites(federation)
    factor = get_share_deviation(len(cohort.sites)) * math.sqrt(
        len(cohort.sites)
    )  # the total's noise, of one site's view
    if "centre" not in statistics:
        centre_deviation, deviation = (
            deviation / math.sqrt(CENTRE_SHARE),
            deviation / math.sqrt(1 - CENTRE_SHARE),
        )
        total = cohort.compute_sum("sum_private_directions", readout, deviation=centre_deviation)
        statistics = estimate_centre(total["directions"], factor * centre_deviation)
    image_count = sum(federation.state.lineage_entry.sites.values())
    deviations = Deviations.divide_budget(deviation, image_count, len(statistics["centre"]))
    is_first = strategy.task.index == federation.state.run.first_task
    first_class = 0 if is_first else strategy.task.old_class_count
    request = readout | {"centre": statistics["centre"]}
    total = cohort.compute_sum(
        "sum_private_moments", request, deviations=vars(deviations), first_class=first_class
    )

    added: StateDict = {
        "sums": F.pad(total["sums"], (0, 0, first_class, 0)),
        "counts": F.pad(total["counts"], (first_class, 0)),
        "count_variance": (torch.arange(class_count) >= first_class).double()
        * (factor * deviations.counts) ** 2,
    }
    if deviations.gram:
        added["gram"], added["gram_counts"] = unpack_triangle(total["gram"]), added["counts"].clone()
        added["gram_variance"] = torch.tensor([(factor * deviations.gram) ** 2], dtype=torch.float64)
    for name, value in added.items():
        if name in statistics:
            value[: len(statistics[name])] += statistics[name]
    statistics |= added
    memory |= (
        add_prefix("private", statistics) | readout | add_prefix("solved", solve_private_head(statistics))
    )
