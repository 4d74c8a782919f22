"""Moments with a personal head at each site, for one task or many. docs/moments.md derives it."""

from fedproj.methods.moments import pack_triangle
from fedproj.model.heads import drop_output_layers
from fedproj.settings import Settings
from fedproj.tensors import StateDict, add_prefix, filter_by_prefix
from strategies._solved_head import SolvedHead
from strategies.moments import MomentsStrategy


class PersonalMoments(MomentsStrategy):
    """Sites get the pooled statistics instead of the solved head."""

    client = "moments-personal"
    defaults = MomentsStrategy.defaults | {"tasks": 1}

    @classmethod
    def has_personal_state(cls, settings: Settings) -> bool:
        return True

    def end_task(self) -> None:
        super().end_task()
        moments = SolvedHead(self).moments
        covariance = pack_triangle(moments.shrink_covariance(self.settings.shrinkage))
        self.memory |= add_prefix(
            "pooled", {"means": moments.means, "counts": moments.counts, "covariance": covariance}
        )

    def final_weights(self, site: str | None) -> StateDict:
        if site is None:
            return super().final_weights(site)
        return drop_output_layers(self.model) | filter_by_prefix(self.memory, ["readout", "pooled"])
