"""Prompt gradient projection (TPPR, section C): keep changes out of the space that old tasks use."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_token_moments(trace: Sequence[Tensor], prompts: Tensor) -> Tensor:
    """Return each layer's second moments (L, D, D) of s = e + p: a mean over tokens, summed over images.

    `trace` holds the patch tokens e (B, N, D) that enter each layer, and p is the layer's mean
    prompt. Both are standardised first, as the layer does, or a few huge tokens would be all.
    """
    moments = []
    for tokens, layer_prompts in zip(trace, prompts, strict=True):
        width = [tokens.shape[-1]]
        sums = F.layer_norm(tokens.float(), width) + F.layer_norm(layer_prompts, width).mean(dim=0)
        rows = sums.flatten(0, 1)
        moments.append(rows.T @ rows / tokens.shape[1])
    return torch.stack(moments)


def compute_protected_basis(moments: Tensor, threshold: float, known: Tensor | None = None) -> Tensor:
    """Return each layer's fewest orthonormal directions (L, D, K) that hold a share of the energy.

    They are leading eigenvectors, added to the `known` ones if there are any, as PGP does. A layer
    that needs fewer than K has columns of zeros.
    """
    moments = moments.double()
    known = moments[..., :0] if known is None else known.double()
    energies, vectors = torch.linalg.eigh(project_change(project_change(moments, known).mT, known))
    energies, vectors = energies.flip(-1), vectors.flip(-1)
    unprotected = energies.flip(-1).cumsum(dim=-1).flip(-1)
    needed = unprotected > (1 - threshold) * moments.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
    added = (vectors * needed[:, None])[..., : int(needed.sum(dim=-1).max())]
    return torch.cat([known, added], dim=-1).float()


def project_change(change: Tensor, basis: Tensor) -> Tensor:
    """Eq. 20: remove from a change of the prompts (L, P, D) its part in the protected space."""
    return change - change @ basis @ basis.mT


def attach_gradient_projection(prompts: Tensor, basis: Tensor) -> Tensor:
    """Return the same prompts, through which only a projected gradient flows back."""
    if not prompts.requires_grad:
        return prompts
    view = prompts.view_as(prompts)
    view.register_hook(lambda gradient: project_change(gradient, basis))
    return view
