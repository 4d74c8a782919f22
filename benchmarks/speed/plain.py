"""The baseline: timm's blocks over concatenated prompts under autocast, with the teacher at the client."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedproj.data.images import Batch
from fedproj.methods import losses
from fedproj.methods.projection import project_change
from fedproj.model.backbone import Backbone
from fedproj.model.heads import ANCHOR_WIDTH
from fedproj.model.pretrained import load_pretrained
from fedproj.settings import Settings
from fedproj.tensors import StateDict


class PlainClient:
    """Trains as most research code does. With a parcel it is TPPR, and without it plain prompt tuning."""

    def __init__(self, backbone: Backbone, settings: Settings, weights: StateDict, parcel: StateDict) -> None:
        self._backbone, self._settings, self._parcel = backbone, settings, parcel
        self._vit: Any = load_pretrained(backbone.name, backbone.image_size).module.to(backbone.device)
        self._student = nn.ParameterDict(
            {
                "prompts": weights["prompts"].clone(),
                "head": nn.Linear(backbone.width, len(weights["head.weight"])),
                "mapper": nn.Linear(backbone.width, ANCHOR_WIDTH),
            }
        ).to(backbone.device)
        self._teacher = copy.deepcopy(self._student).requires_grad_(False)

    def fit(self, batches: Iterable[Batch], old: int) -> None:
        """Take a step for each batch. The first `old` classes are those of earlier tasks."""
        parcel, settings, prompts = self._parcel, self._settings, self._student["prompts"]
        optimizer = torch.optim.Adam(self._student.parameters())
        for pixels, labels in batches:
            real = self._compute_outputs(self._student, pixels)
            loss = F.cross_entropy(real.logits[:, old:], labels - old)
            if parcel and real.mapped is not None:
                anchors = parcel["anchors"][labels - old]
                loss = loss + losses.compute_bounding_loss(real.mapped, anchors, settings.bounding_radius)
                synthetic = self._backbone.normalize_images(parcel["images"][: settings.replay_batch])
                teacher = self._compute_outputs(self._teacher, synthetic)
                loss = loss + losses.compute_distillation_loss(
                    self._compute_outputs(self._student, synthetic), teacher, 2
                )
            optimizer.zero_grad()
            loss.backward()
            if parcel:
                prompts.grad = project_change(prompts.grad, parcel["basis"])
            optimizer.step()

    def _compute_outputs(self, learnt: nn.ParameterDict, pixels: Tensor) -> losses.Outputs:
        vit = self._vit
        with self._backbone.hardware.autocast():
            tokens = vit._pos_embed(vit.patch_embed(pixels))
            count = tokens.shape[1]
            for block, prompts in zip(vit.blocks, learnt["prompts"], strict=True):
                tokens = block(torch.cat([tokens, prompts.expand(len(tokens), -1, -1)], dim=1))[:, :count]
            features = vit.norm(tokens)[:, 0].float()
        return losses.Outputs(learnt["head"](features), learnt["mapper"](features))
