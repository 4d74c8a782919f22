"""FedBABU's fixed head, and its fine-tuning at the end."""

import torch

from fedproj.data.names import get_class_key
from fedproj.federation.client import Client
from fedproj.tensors import StateDict, create_generator


class FedBABUClient(Client):
    """Every site draws the same random head, and so pulls the body the same way."""

    def assemble_weights(self, received: StateDict) -> StateDict:
        width, seed = self.backbone.width, self.settings.seed
        generators = (create_generator(seed, "fixed head", get_class_key(name)) for name in self.task.classes)
        rows = torch.stack([torch.rand(width, generator=generator) for generator in generators])
        return received | {"head.weight": ((2 * rows - 1) / width**0.5).to(self.backbone.device)}

    def personal_model(self, received: StateDict) -> StateDict:
        """Fine-tune the whole model. The result is not used in later rounds."""
        return self.fit(
            self.assemble_weights(received), [*self.layout.shared, "head"], self.settings.personal_epochs
        )[0]
