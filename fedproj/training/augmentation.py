"""Random transformations of a batch of pixels (B, 3, S, S), on its device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def shift_randomly(pixels: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    """Translate each image by up to `fraction` of its side, with reflection padding: a random crop."""
    count, side = len(pixels), pixels.shape[-1]
    padding = round(fraction * side)
    padded = F.pad(pixels, [padding] * 4, mode="reflect")
    corners = torch.randint(2 * padding + 1, (count, 2), generator=generator).tolist()
    crops = zip(padded.unbind(), corners, strict=True)
    return torch.stack([image[:, y : y + side, x : x + side] for image, (y, x) in crops])


def augment_pixels(pixels: Tensor, mode: str, generator: torch.Generator) -> Tensor:
    """Apply `mode`, a value of the `augment` setting."""
    if "crop" in mode:
        pixels = shift_randomly(pixels, 1 / 8, generator)
    if "flip" in mode:
        is_flipped = torch.rand(len(pixels), 1, 1, 1, generator=generator) < 0.5
        pixels = torch.where(is_flipped.to(pixels.device, non_blocking=True), pixels.flip(3), pixels)
    return pixels
