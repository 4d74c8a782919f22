"""The closed-form head, as a component that any strategy with shared features can use."""

import itertools

import torch
from torch import Tensor

from fedproj.errors import FedprojError, format_names
from fedproj.events import logger
from fedproj.federation.strategy import Cohort, Strategy
from fedproj.methods.drift import Drift, compute_whitener
from fedproj.methods.moments import Moments, pack_triangle, shrink_matrices, solve_head, unpack_triangle
from fedproj.methods.noise_levels import (
    compute_noise_deviations,
    get_class_sum_deviation,
    get_token_deviation,
)
from fedproj.model.heads import drop_output_layers
from fedproj.privacy.noise import derive_key, draw_gaussian, get_share_deviation
from fedproj.tensors import (
    StateDict,
    add_prefix,
    digest_tensors,
    filter_by_prefix,
    interpolate_weights,
    strip_prefix,
)

TRUST_FRACTIONS = [1, 1 / 2, 1 / 4, 1 / 8]
_METRIC_SHRINKAGE = 0.1
_MIN_SPREAD = 1e-4


class SolvedHead:
    """Keeps the federation's moments in a strategy's memory. Its client needs `clients/_statistics.py`."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._settings = strategy, strategy.settings
        self._readout = strategy.backbone.select_readout(strategy.settings.readout_layers)

    @property
    def moments(self) -> Moments:
        """The sums over all images so far, under the current adapters."""
        return Moments(**strip_prefix("moments", self._strategy.memory))

    @property
    def _adapters(self) -> StateDict:
        return drop_output_layers(self._strategy.model)

    def add_task(self, *, has_trust_region: bool = False, with_tokens: bool = False) -> Tensor | None:
        """Add the task's images to the moments, and return their token moments if `with_tokens`.

        With `has_trust_region`, the strategy's adapters may first be moved back toward the previous task's.
        """
        strategy = self._strategy
        tuned = self._adapters

        def collect_sums(cohort: Cohort) -> tuple[Tensor, Tensor, StateDict]:
            strategy.model |= tuned
            survey_request, fractions = add_prefix("after", self._adapters), list[float]()
            if has_trust_region and self._has_drifted():
                survey_request, fractions = self._build_drift_request(), TRUST_FRACTIONS
            with_spread = bool(self._settings.statistics_noise) and "spread" not in strategy.memory
            survey = cohort.compute_sum(
                "survey_task",
                survey_request if fractions or with_spread else {},
                fractions=fractions,
                with_spread=with_spread,
            )
            if fractions:
                self._apply_trust_region(survey)
            counts = survey["counts"].round()
            admitted = (
                counts >= self._settings.min_class_images
            )  # a site that has left may have had the others
            deviations = self._choose_deviations(survey, counts[admitted], len(cohort.sites))
            request = {"admitted": admitted, "exposed": self._find_exposed_classes(survey)}
            request |= add_prefix("after", self._adapters | self._readout)
            if self._has_drifted():
                request |= add_prefix("before", strip_prefix("before", strategy.memory) | self._readout)
            sums = cohort.compute_sum("sum_moments", request, with_tokens=with_tokens, deviations=deviations)
            variance = len(cohort.sites) * (deviations["gram"] * get_share_deviation(len(cohort.sites))) ** 2
            return counts, admitted, sums | {"noise_variance": torch.tensor([variance], dtype=torch.float64)}

        counts, admitted, sums = Cohort.run_with_retries(strategy.federation, collect_sums)
        self._add_sums(admitted, sums)
        self._defer_small_classes(counts, admitted)
        return unpack_triangle(sums["tokens"]) if with_tokens else None

    def add_missing_noise(self) -> None:
        """Add noise to second moments that were stored exactly. Their digest is its key, so it repeats."""
        memory, level = self._strategy.memory, self._settings.statistics_noise
        if (
            not level
            or "moments.gram" not in memory
            or self.moments.noise_variance.any()
            or not self.moments.counts.any()
        ):
            return
        moments, key = self.moments, digest_tensors(filter_by_prefix(memory, ["moments"]))
        count = moments.counts.sum()
        memory["spread"] = (moments.gram.trace() / count - (moments.sums.sum(dim=0) / count).square().sum())[
            None
        ].clamp(min=_MIN_SPREAD * len(moments.gram))
        deviation = compute_noise_deviations(
            level, float(memory["spread"]), moments.counts[moments.counts > 0]
        )["gram"]
        for name, scale in (
            ("moments.gram", deviation),
            ("tokens", get_token_deviation(level, self._strategy.backbone.width)),
        ):
            if name in memory:
                memory[name] = memory[name] + unpack_triangle(
                    scale * draw_gaussian(pack_triangle(memory[name]).shape, derive_key(key, name))
                )
        memory["moments.noise_variance"] = torch.tensor([deviation**2], dtype=torch.float64)
        memory |= add_prefix("solved", solve_head(self.moments, self._settings.shrinkage))
        for name in filter_by_prefix(memory, ["pooled"]):
            del memory[name]

    def get_model(self) -> StateDict:
        """Return the whole classifier."""
        memory = self._strategy.memory
        return self._adapters | filter_by_prefix(memory, ["readout"]) | strip_prefix("solved", memory)

    def _has_drifted(self) -> bool:
        memory = self._strategy.memory
        has_sums = "moments.counts" in memory and bool(memory["moments.counts"].any())
        return has_sums and any(
            not value.equal(memory[f"before.{name}"]) for name, value in self._adapters.items()
        )

    def _defer_small_classes(self, counts: Tensor, admitted: Tensor) -> None:
        """Defer the classes that were not admitted, so that a continued run counts their images again."""
        strategy, minimum = self._strategy, self._settings.min_class_images
        task, state = strategy.task, strategy.federation.state
        small = [*itertools.compress(task.classes, (counts > 0) & ~admitted)]
        if not state.later_task_count and not self.moments.counts.any():
            raise FedprojError(
                f"every class has fewer than min-class-images={minimum} training images, so nothing can be "
                "learnt: add images, or lower min-class-images"
            )
        if small:
            logger.warning(
                f"Left out of the sums, with fewer than min-class-images={minimum} new images: "
                f"{format_names(small)}"
            )
        state.defer_classes(small)

    def _find_exposed_classes(self, survey: StateDict) -> Tensor:
        """Mark the classes of which one site could subtract its part and leave under `min-class-images`."""
        minimum, holders = self._settings.min_class_images, survey["large_holders"].round()
        remaining = survey["small_counts"].round() - (minimum - 1) * (holders == 0)
        return (holders <= 1) & (remaining < minimum)

    def _choose_deviations(self, survey: StateDict, counts: Tensor, site_count: int) -> dict[str, float]:
        """Scale the noise to one image's squared distance from the mean, which the first task measures."""
        strategy, width = self._strategy, self._strategy.backbone.get_feature_width(self._readout)
        if "spread" in survey and survey["spread"][1] > 0:
            strategy.memory["spread"] = (survey["spread"][:1] / survey["spread"][1]).clamp(
                min=_MIN_SPREAD * width
            )
        spread = float(strategy.memory.get("spread", width / 2))
        deviations = compute_noise_deviations(self._settings.statistics_noise, spread, counts, site_count)
        if self._settings.statistics_noise:
            deviations["exposed_sums"] = get_class_sum_deviation(spread, width)
            if strategy.federation.state.run.rebuilds:  # the two runs' totals differ by the withdrawn site's
                deviations["sums"] = deviations["exposed_sums"]
        return deviations

    def _build_drift_request(self) -> StateDict:
        """Return what sites need to measure the drift in the metric of the old classes' covariance."""
        strategy, width = self._strategy, self._strategy.backbone.width
        whitener = compute_whitener(
            shrink_matrices(self.moments.covariance[:width, :width], _METRIC_SHRINKAGE)
        )
        endpoints = add_prefix("after", self._adapters) | filter_by_prefix(strategy.memory, ["before"])
        return endpoints | {"whitener": whitener.float()}

    def _apply_trust_region(self, survey: StateDict) -> None:
        """Keep the largest fraction of the task's tuning whose drift stays within the trust region."""
        strategy = self._strategy
        is_safe = survey["drifts"] < self._settings.trust_region * survey["variance"]
        fraction = next(itertools.compress(TRUST_FRACTIONS, is_safe), 0)
        strategy.model |= interpolate_weights(
            strip_prefix("before", strategy.memory), strategy.model, fraction
        )
        strategy.details.setdefault("kept_share", {})[str(strategy.task.index + 1)] = fraction

    def _add_sums(self, admitted: Tensor, sums: StateDict) -> None:
        memory, gram = self._strategy.memory, unpack_triangle(sums["gram"])
        total = Moments(
            gram,
            gram.new_zeros(len(admitted), len(gram)),
            gram.new_zeros(len(admitted)),
            sums["noise_variance"],
        )
        total.sums[admitted], total.counts[admitted] = sums["sums"], sums["counts"]
        if "moments.counts" in memory:
            old = self.moments
            if (drift_sums := strip_prefix("drift", sums)) and admitted.any():
                drift_sums["change"] = unpack_triangle(drift_sums["change"])
                old = Drift.fit_to_sums(drift_sums, total, self._settings.drift_ridge).transform_moments(old)
            total = old + total
        memory |= add_prefix("moments", vars(total)) | self._readout
        memory |= add_prefix("before", self._adapters)
        memory |= add_prefix("solved", solve_head(total, self._settings.shrinkage))
