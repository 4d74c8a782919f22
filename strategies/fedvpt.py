"""FedVPT: shallow prompts (Jia et al. 2022), averaged."""

from fedproj.federation.strategy import Strategy
from strategies._defaults import SHALLOW_PROMPT_DEFAULTS


class FedVPT(Strategy):
    """The prompts join the first layer's input only."""

    supports_epsilon = True
    defaults = SHALLOW_PROMPT_DEFAULTS
