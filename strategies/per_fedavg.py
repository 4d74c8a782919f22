"""Per-FedAvg (Fallah et al. 2020): a shared model that is good after one step at any site."""

from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.settings import Settings
from fedproj.settings.methods import MetaLearningSettings


class PerFedAvg(Strategy):
    """The server only averages; the meta-learning is in the client."""

    client = "per-fedavg"
    setting_groups = (MetaLearningSettings,)
    defaults = {"adapter": "full", "tasks": 1}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout(shared=(*list_adapter_parts(settings), "head"))
