"""Frozen linear layers whose products, in a training step, are taken in 8-bit integers.

A CPU with VNNI multiplies those twice as fast as bf16. Each token and each row of weights has its own
scale, as in SwitchBack (Wortsman et al. 2023). Without gradients a layer works as it always does, so
no score, sum or prediction is rounded in this way.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_MAX_INTEGER, _ZERO_POINT = 126, 128  # one step is spare, since the scales are rounded to bf16
_MIN_TOKEN_COUNT = 128
"""With fewer, as for prompts, rounding takes longer than it saves."""


class PackedMatrix(NamedTuple):
    """A matrix (O, I) in oneDNN's layout for integers, and the scale of each row."""

    integers: Tensor
    scales: Tensor

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> "PackedMatrix":
        """Round a bf16 matrix."""
        integers, scales = _quantize_rows(matrix.contiguous())
        return cls(torch.ops.onednn.qlinear_prepack(integers, None), scales.float().flatten())

    def multiply_rows(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return rows (..., I) times the transposed matrix, plus a bias."""
        integers, scales = _quantize_rows(rows.contiguous())
        # The fast kernel takes unsigned bytes. For signed ones oneDNN falls back to a scalar loop.
        unsigned = integers.view(torch.uint8).bitwise_xor_(_ZERO_POINT)
        offsets = torch.zeros(len(self.scales), dtype=torch.long)
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned,
            1.0,
            _ZERO_POINT,
            self.integers,
            self.scales,
            offsets,
            None,
            1.0,
            0,
            rows.dtype,
            "none",
            [],
            "",
        )
        return product.mul_(scales) if bias is None else torch.addcmul(bias, product, scales, out=product)


class Int8Linear(nn.Module):
    """Replaces a frozen `nn.Linear`, under the same parameter names."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self._frozen = layer.weight, layer.bias, (layer.weight,)

    @functools.cached_property
    def packed(self) -> tuple[PackedMatrix, PackedMatrix]:
        """The weights for the forward and the backward pass, made at the first step."""
        return PackedMatrix.from_matrix(self.weight), PackedMatrix.from_matrix(self.weight.T)

    def forward(self, tokens: Tensor) -> Tensor:
        is_frozen = self.weight is self._frozen[0]  # a method that trains the backbone swaps it
        if is_frozen and tokens.requires_grad and tokens.shape[:-1].numel() >= _MIN_TOKEN_COUNT:
            product: Tensor = _Int8Product.apply(tokens, self)
            return product
        return nn.functional.linear(tokens, self.weight, self.bias)


def use_int8(module: nn.Module) -> None:
    """Replace every linear layer within a frozen bf16 module."""
    for name, child in list(module.named_modules()):
        if type(child) is nn.Linear:
            module.set_submodule(name, Int8Linear(child))


class _Int8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, layer: Int8Linear) -> Tensor:
        forward, ctx.transposed = layer.packed
        return forward.multiply_rows(tokens, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.transposed.multiply_rows(gradient), None


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return signed bytes and a scale for each bf16 row, whose product is nearly the row."""
    # Floats without their sign bit are ordered as integers are, and those are compared far faster.
    largest = (rows.view(torch.int16) & 0x7FFF).amax(dim=-1, keepdim=True).view(torch.bfloat16)
    scales = (largest / _MAX_INTEGER).clamp_(min=1e-30)
    return (rows / scales).round_().to(torch.int8), scales
