"""A linear probe: only a head is trained, on the frozen backbone's features."""

from fedproj.federation.strategy import Layout, Strategy
from fedproj.settings import Settings


class LinearProbe(Strategy):
    """The head is trained by gradient steps. `moments` with `rounds=0` solves it instead."""

    supports_epsilon = True
    defaults = {"adapter": "none"}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout.with_head(settings)
