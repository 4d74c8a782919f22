"""Gaussian noise that is unpredictable without a key, and the share of it that each site adds to a sum."""

import hmac
import json
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedproj.privacy.masking import add_mask, create_secret


def draw_gaussian(shape: tuple[int, ...], key: bytes | None = None) -> Tensor:
    """Return standard normal float64 values from the AES key stream of `key`, by default a new one."""
    bits = {"": torch.zeros(math.prod(shape), dtype=torch.long)}
    add_mask(bits, key or create_secret(), +1)
    uniform = ((bits[""] & (2**52 - 1)).double() + 0.5) / 2**52
    return torch.special.ndtri(uniform).view(shape)


def derive_key(secret: bytes, *context: object) -> bytes:
    """Return the key for `context`, a sequence of JSON values."""
    return hmac.digest(secret, json.dumps(context).encode(), "sha256")


def get_share_deviation(site_count: int) -> float:
    """Return the deviation of each site's noise at which that of all sites but any one has deviation 1."""
    return 1 / math.sqrt(max(1, site_count - 1))


@dataclass(frozen=True)
class NoiseShare:
    """One site's noise for one sum over `site_count` sites.

    Half of its variance depends only on `images_key`, so it is the same whenever these images are summed and
    cannot be averaged away. The other half depends on `request_key`, so it does not cancel in the difference
    of two sums with other weights or other sites.
    """

    images_key: bytes
    request_key: bytes
    site_count: int

    def draw_noise(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return standard normal values for the statistic `name`."""
        first, second = (
            draw_gaussian(shape, derive_key(key, name)) for key in (self.images_key, self.request_key)
        )
        return (first + second) / math.sqrt(2)

    def add_noise(self, name: str, values: Tensor, deviation: float) -> Tensor:
        """Add this site's share of noise of `deviation` to the statistic `name`."""
        if not deviation:
            return values
        return values.cpu() + deviation * get_share_deviation(self.site_count) * self.draw_noise(
            name, values.shape
        )
