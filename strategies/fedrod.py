"""FedRoD (Chen and Chao 2022): a generic model, and a personal head that corrects its logits."""

from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.settings import Settings


class FedRoD(Strategy):
    """The server averages the backbone and the generic head."""

    client = "fedrod"
    defaults = {"adapter": "full", "tasks": 1}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout(shared=(*list_adapter_parts(settings), "head"), personal=("own_head",))
