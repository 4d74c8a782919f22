"""FedRep (Collins et al. 2021): a shared representation under personal heads."""

from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.settings import Settings
from fedproj.settings.methods import PersonalEpochSettings


class FedRep(Strategy):
    """The server averages the backbone and never receives a head."""

    client = "fedrep"
    setting_groups = (PersonalEpochSettings,)
    defaults = {"adapter": "full", "tasks": 1}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout(shared=list_adapter_parts(settings), personal=("head",))
