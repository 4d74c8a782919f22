"""The adapters of plain ViTs: deep prompts, shallow prompts and gains.

Random prompts draw much of the attention and can halve the accuracy. Their initialisation avoids that
without real images, because a layer's queries are much the same for any smooth image.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedproj.model.adapters.base import Adapter, ForwardPass
from fedproj.model.vit import compute_attention_inputs
from fedproj.tensors import StateDict

if TYPE_CHECKING:
    from fedproj.model.backbone import Backbone

_ATTENTION_SHARE = 0.05
_STEP_COUNT, _STEP_SIZE = 40, 0.1


class _ViTArgument(Adapter):
    """One tensor, which `PromptedViT` takes as the keyword argument named after the part."""

    def list_tensor_names(self, backbone: "Backbone") -> list[str]:
        return [""] if backbone.is_plain_vit else []

    def modify_pass(self, backbone: "Backbone", forward: ForwardPass, tensors: StateDict) -> None:
        forward.arguments[self.part] = tensors[""]


class DeepPrompts(_ViTArgument):
    """Prompts (L, P, D) that join each layer's input."""

    default_lr = 0.3
    setting_keys = ("prompts",)

    def create_tensors(
        self, backbone: "Backbone", settings: Mapping[str, Any], generator: torch.Generator
    ) -> StateDict:
        """Optimise prompts of unit variance until each head gives them a small share of its attention.

        A layer normalises its prompts, so their scale only sets how far one step moves them. With unit
        variance, one learning rate suits every backbone.
        """
        layers, count = [], settings["prompts"]
        trace = _trace_tokens(backbone, _create_probe_images(generator))
        for block, tokens in zip(backbone.module.vit.blocks, trace, strict=True):
            queries, keys, _ = compute_attention_inputs(block, tokens)
            queries = queries.float() * block.attn.scale
            log_normalizer = (queries @ keys.float().mT).logsumexp(dim=-1, keepdim=True)
            prompts = torch.randn(1, count, backbone.width, generator=generator).to(backbone.device)
            optimizer = torch.optim.Adam([prompts.requires_grad_()], _STEP_SIZE)
            for _ in range(_STEP_COUNT):
                prompt_keys = compute_attention_inputs(block, prompts.to(tokens.dtype))[1].float()
                log_odds = queries @ prompt_keys.mT - log_normalizer  # (B, H, N, P)
                log_share = log_odds.logsumexp(dim=(0, 2)) - math.log(tokens.shape[:2].numel())
                optimizer.zero_grad()
                (log_share - math.log(_ATTENTION_SHARE / count)).square().sum().backward()
                optimizer.step()
            layers.append(F.layer_norm(prompts.detach()[0], [backbone.width]))
        return {"": torch.stack(layers).cpu()}


class InputPrompts(_ViTArgument):
    """Prompts (P, D) that join the first layer's input."""

    default_lr = 0.03
    setting_keys = ("prompts",)

    def create_tensors(
        self, backbone: "Backbone", settings: Mapping[str, Any], generator: torch.Generator
    ) -> StateDict:
        """Sample the patch tokens of a uniformly grey image."""
        patches = _trace_tokens(backbone, torch.full((1, 3, 1, 1), 0.5))[0][0].float().cpu()
        return {"": patches[torch.randint(len(patches), (settings["prompts"],), generator=generator)]}


class Gains(_ViTArgument):
    """Gains (L, 2, D). The outputs of each layer's two norms are multiplied by 1 + gains."""

    default_lr = 0.01
    setting_keys = ("gain-lr",)

    def create_tensors(
        self, backbone: "Backbone", settings: Mapping[str, Any], generator: torch.Generator
    ) -> StateDict:
        return {"": torch.zeros(backbone.depth, 2, backbone.width)}


def _create_probe_images(generator: torch.Generator) -> Tensor:
    """Return random images whose contrast falls with frequency, as a photograph's does."""
    count, size = 8, 112
    images = torch.full((count, 3, size, size), 0.5)
    for cells in (2, 4, 8, 16, 32):
        luminance = torch.randn(count, 1, cells, cells, generator=generator)
        colour = torch.randn(count, 3, cells, cells, generator=generator)
        images += 0.2 * F.interpolate(luminance + 0.6 * colour, size, mode="bicubic") / cells**0.5
    return images.clamp(0, 1)


def _trace_tokens(backbone: "Backbone", images: Tensor) -> list[Tensor]:
    trace: list[Tensor] = []
    backbone.extract_features({}, backbone.normalize_images(images), trace)
    return trace
