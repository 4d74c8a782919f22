"""TARGET (Zhang et al., ICCV 2023): data-free replay from trained noise, with no text."""

from fedproj.methods.synthesis import SynthesisConfig
from fedproj.settings.methods import ReplaySettings
from strategies.lander import Lander


class Target(Lander):
    """LANDER's predecessor: no anchors, and a fixed weight for distillation."""

    setting_groups = (ReplaySettings,)
    synthesis_config = SynthesisConfig(statistics_weight=10, adversary_where_agreed=True, meta_learning=True)
    defaults = Lander.defaults | {
        "adaptive-weights": False,
        "current-weight": 1,
        "previous-weight": 25 / 4,  # its distillation lacks our factor T^2
        "synthesis-steps": 10,
        "head-lr": 2,  # that weight lengthens the head's steps too, and longer ones overshoot
    }
