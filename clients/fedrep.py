"""FedRep's alternating updates."""

from fedproj.federation.client import Client
from fedproj.tensors import StateDict


class FedRepClient(Client):
    """Fits the head to the representation that it received, then the representation to that head."""

    def update(self, weights: StateDict) -> tuple[StateDict, float]:
        weights, _ = self.fit(weights, ["head"], self.settings.personal_epochs)
        return self.fit(weights, self.layout.shared)
