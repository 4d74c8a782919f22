"""The calibration of noise to a differential-privacy budget, with Opacus's accountants.

A *unit* is an image, or a group of images. A Gaussian mechanism whose sensitivity to one unit is 1 and
whose deviation is sigma / sqrt(share) spends that share of the budget, and shares add up exactly (Dong et
al. 2022). docs/privacy.md lists the mechanisms.
"""

import functools
import math
import warnings
from dataclasses import dataclass
from statistics import NormalDist

_COUNT_SHARE, _COUNT_SHARE_WITH_CLASS_NAMES = 0.02, 0.1
_FINAL_EVALUATION_SHARE = 0.5


@dataclass(frozen=True)
class Budget:
    """One run's budget. With `has_public_classes`, no part of it is spent on releasing the class names."""

    epsilon: float
    delta: float
    has_public_classes: bool

    @functools.cached_property
    def sigma(self) -> float:
        """The deviation of a single Gaussian mechanism that spends the whole budget."""
        from opacus.accountants.analysis.gdp import delta_eps_mu  # slow to import
        from scipy.optimize import brentq

        return 1 / brentq(lambda mu: delta_eps_mu(eps=self.epsilon, mu=mu) - self._gaussian_delta, 1e-9, 50)

    @property
    def count_deviation(self) -> float:
        """The deviation of the noise on a site's class counts."""
        return self.sigma / math.sqrt(self._count_share)

    @property
    def class_threshold(self) -> float:
        """The noisy count above which a class is named. A class of one unit passes it with half of delta."""
        return 1 - self.count_deviation * NormalDist().inv_cdf(self.delta / 2)

    @property
    def training_deviation(self) -> float:
        """The deviation of a mechanism that spends all that the class counts leave of the budget."""
        return self.sigma / math.sqrt(1 - self._count_share)

    def get_evaluation_deviation(self, evaluation_count: int, is_final: bool) -> float:
        """Return the deviation for one of a run's evaluations, which share each test unit's budget."""
        if evaluation_count == 1:
            return self.sigma
        share = (
            _FINAL_EVALUATION_SHARE if is_final else (1 - _FINAL_EVALUATION_SHARE) / (evaluation_count - 1)
        )
        return self.sigma / math.sqrt(share)

    def find_noise_multiplier(self, sample_rate: float, step_count: int) -> float:
        """Return DP-SGD's noise multiplier at which its steps and the class counts spend the budget."""
        return _find_noise_multiplier(
            self.epsilon, self._gaussian_delta, self.count_deviation, sample_rate, step_count
        )

    @property
    def _count_share(self) -> float:
        return _COUNT_SHARE if self.has_public_classes else _COUNT_SHARE_WITH_CLASS_NAMES

    @property
    def _gaussian_delta(self) -> float:
        return self.delta if self.has_public_classes else self.delta / 2


@functools.lru_cache(maxsize=256)
def _find_noise_multiplier(
    epsilon: float, delta: float, count_deviation: float, sample_rate: float, step_count: int
) -> float:
    from opacus.accountants import RDPAccountant
    from scipy.optimize import brentq

    accountant, orders = (
        RDPAccountant(),
        [1.25, 1.5, 1.75, 2.5, *range(2, 33), *(2**power for power in range(6, 13))],
    )

    def compute_excess(multiplier: float) -> float:
        accountant.history = [(count_deviation, 1.0, 1), (multiplier, sample_rate, step_count)]
        return accountant.get_epsilon(delta, alphas=orders) - epsilon

    with warnings.catch_warnings(
        action="ignore"
    ):  # the best order is an extreme one at the ends of the search
        return brentq(compute_excess, 0.05, 1e6, rtol=1e-4) * (1 + 2e-4)
