"""SingleSet-VPT: each site tunes shallow prompts and a head alone."""

from fedproj.federation.strategy import Layout, Strategy, list_adapter_parts
from fedproj.settings import Settings
from strategies._defaults import SHALLOW_PROMPT_DEFAULTS


class LocalVPT(Strategy):
    """Sites send only image counts, losses and scores."""

    defaults = SHALLOW_PROMPT_DEFAULTS | {"tasks": 1}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout(personal=(*list_adapter_parts(settings), "head"))
