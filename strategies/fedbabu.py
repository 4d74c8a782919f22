"""FedBABU (Oh et al. 2022): only the body is trained and averaged, under a fixed random head."""

from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.settings import Settings
from fedproj.settings.methods import PersonalEpochSettings


class FedBABU(Strategy):
    """The head is derived from the seed, so it is not sent."""

    client = "fedbabu"
    setting_groups = (PersonalEpochSettings,)
    defaults = {"adapter": "full", "tasks": 1}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout(shared=list_adapter_parts(settings))
