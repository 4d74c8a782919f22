"""pFedPG (Yang et al., ICCV 2023): the server generates each site's own prompts.

A site tunes the prompts that it is sent, under a head that stays with it. The server takes the
change as a gradient for the generator, the prompt basis and that site's descriptor.
"""

import torch
from torch import Tensor

from fedproj.federation.strategy import Layout, Reply, Strategy
from fedproj.methods.prompt_generation import (
    compute_surrogate_loss,
    create_generator_weights,
    generate_prompts,
)
from fedproj.settings import Settings
from fedproj.settings.methods import PromptGenerationSettings
from fedproj.tensors import StateDict, add_prefix, create_generator, strip_prefix
from strategies._defaults import SHALLOW_PROMPT_DEFAULTS


class PFedPG(Strategy):
    """`model` holds the generator and the descriptors. Only generated prompts are sent."""

    setting_groups = (PromptGenerationSettings,)
    defaults = SHALLOW_PROMPT_DEFAULTS | {"tasks": 1}

    @classmethod
    def layout(cls, settings: Settings) -> Layout:
        return Layout(shared=("input_prompts",), personal=("head",))

    def begin_run(self) -> None:
        super().begin_run()
        basis, kind = self.model["input_prompts"], self.settings.prompt_generator
        self.model = add_prefix("generator", create_generator_weights(kind, basis, self.stream("generator")))

    def get_descriptor(self, site: str) -> Tensor:
        """Return d_n. A site that has not trained yet, whenever it joins, gets one from its name."""
        stream = create_generator(self.settings.seed, "descriptor", site)
        initial = torch.randn(self.model["generator.basis"].shape, generator=stream)
        return self.model.get(f"descriptor.{site}", initial)

    def weights_for(self, site: str) -> StateDict:
        kind = self.settings.prompt_generator
        return {
            "input_prompts": generate_prompts(
                kind, strip_prefix("generator", self.model), self.get_descriptor(site)
            )
        }

    def aggregate(self, updates: dict[str, Reply]) -> StateDict:
        """Take one gradient step on the sum of the sites' surrogate losses."""
        descriptors = {site: self.get_descriptor(site).clone().requires_grad_() for site in updates}
        generator = {
            name: value.clone().requires_grad_()
            for name, value in strip_prefix("generator", self.model).items()
        }
        for site, reply in updates.items():
            generated = generate_prompts(self.settings.prompt_generator, generator, descriptors[site])
            compute_surrogate_loss(generated, reply.tensors["input_prompts"]).backward()
        # Sites that join a finished run must not change the prompts of those that do not train.
        learnt = add_prefix("descriptor", descriptors) | (
            {} if self.task.is_revisit else add_prefix("generator", generator)
        )
        return self.model | {
            name: (value - self.settings.server_lr * value.grad).detach()
            for name, value in learnt.items()
            if value.grad is not None
        }
