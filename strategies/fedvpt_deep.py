"""FedVPT-D: deep prompts (Jia et al. 2022) and a linear head, averaged."""

from fedproj.federation.strategy import Strategy


class FedVPTDeep(Strategy):
    """The base strategy as it is, which is also TPPR with all of its parts turned off."""

    supports_epsilon = True
