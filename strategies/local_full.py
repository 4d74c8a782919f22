"""SingleSet-Full: each site trains every weight alone."""

from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.settings import Settings


class LocalFull(Strategy):
    """Sites send only image counts, losses and scores."""

    defaults = {"adapter": "full", "tasks": 1}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout(personal=(*list_adapter_parts(settings), "head"))
