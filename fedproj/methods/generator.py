"""The image generator of TPPR's Eq. 7, as LANDER and TARGET build it."""

import torch
from torch import Tensor, nn

CODE_WIDTH = 256
_ROWS_PER_MAP = 10


class NoisyLayer(nn.Module):
    """Z: BatchNorm, then one random linear map for every ten rows of anchors.

    Each batch draws a new one, which is where the images' variety comes from.
    """

    anchors: Tensor

    def __init__(self, anchors: Tensor) -> None:
        super().__init__()
        self.register_buffer("anchors", anchors)
        rows, width = anchors.shape
        self.norm = nn.BatchNorm1d(width)
        self.maps = nn.Parameter(torch.randn(-(-rows // _ROWS_PER_MAP), width, CODE_WIDTH))

    def forward(self) -> Tensor:
        """Return the batch's codes (B, 256)."""
        groups = self.norm(self.anchors).split(_ROWS_PER_MAP)
        return torch.cat([rows @ matrix for rows, matrix in zip(groups, self.maps, strict=True)])


class TrainedNoise(nn.Module):
    """TARGET's codes: noise that is trained with the generator, and says nothing of the label."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randn(rows, CODE_WIDTH))

    def forward(self) -> Tensor:
        """Return the batch's codes (B, 256)."""
        return self.codes


class ImageGenerator(nn.Module):
    """G: a linear layer and two stages that upsample and convolve, with a learnt mu and sigma."""

    def __init__(self, size: int, channels: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.side = size // 4
        self.project = nn.Linear(CODE_WIDTH, 2 * channels * self.side**2)
        self.decoder = nn.Sequential(
            nn.BatchNorm2d(2 * channels),
            *_create_stage(2 * channels, 2 * channels),
            *_create_stage(2 * channels, channels),
            nn.Conv2d(channels, 3, 3, padding=1),
        )
        self.mu = nn.Parameter(torch.tensor(mean).view(3, 1, 1))
        self.sigma = nn.Parameter(torch.tensor(std).view(3, 1, 1))

    def list_layer_parameters(self) -> list[nn.Parameter]:
        """Return G's own parameters, without mu and sigma."""
        return [*self.project.parameters(), *self.decoder.parameters()]

    def forward(self, codes: Tensor) -> Tensor:
        """Eq. 7: (G(codes) - mu) / sigma, in the backbone's normalised pixels (B, 3, size, size)."""
        grid = self.project(codes).unflatten(1, (-1, self.side, self.side))
        decoded: Tensor = self.decoder(grid.contiguous(memory_format=torch.channels_last))
        return (decoded.float().sigmoid() - self.mu) / self.sigma


def _create_stage(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Upsample(scale_factor=2),
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.2),
    ]
