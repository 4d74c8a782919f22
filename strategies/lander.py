"""LANDER (Tran et al., CVPR 2024): data-free replay around label-text anchors, with every weight trained."""

from fedproj.methods.synthesis import SynthesisConfig
from strategies._replay import ReplayStrategy


class Lander(ReplayStrategy):
    """The defaults suit a pretrained ViT on a CPU. benchmarks/papers has the published protocol."""

    client = "lander"
    synthesis_config = SynthesisConfig(statistics_weight=1, adversary_where_agreed=True)
    weights_by_images = False
    defaults = {
        "adapter": "full",
        "head-lr": 30,
        "previous-weight": 0.4,
        "distil-new-logits": False,
        "synthesis-temperature": 1,
    }
