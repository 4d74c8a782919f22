"""FedAvg (McMahan et al. 2017): every weight is trained and averaged."""

from fedproj.federation.strategy import Strategy


class FedAvg(Strategy):
    """The mean is weighted by the sites' images."""

    supports_epsilon = True
    defaults = {"adapter": "full"}
