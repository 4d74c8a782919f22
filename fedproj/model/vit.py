"""The fast path: a prompted pass over timm's blocks that skips work which cannot affect the output."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

_VECTOR_WIDTH = 16


def is_plain_vit(module: Any) -> bool:
    """Say whether `PromptedViT` computes exactly what this model computes."""
    return (
        type(module) is VisionTransformer
        and isinstance(getattr(module.patch_embed, "proj", None), nn.Conv2d)
        and module.global_pool in ("token", "avg")
        and not getattr(module, "pool_include_prefix", False)
        and all(
            type(block) is Block
            and type(block.attn) is Attention
            and hasattr(block.mlp, "act")
            and getattr(block.attn, "gate", None) is None
            for block in module.blocks
        )
    )


class PromptedViT(nn.Module):
    """A timm ViT that takes deep or shallow prompts."""

    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.vit: Any = vit

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Cast the frozen weights once. The closing norms stay fp32, and so do the features."""
        for name, child in self.vit.named_children():
            if name not in ("norm", "fc_norm"):
                child.to(dtype)
        for parameter in self.vit.parameters(recurse=False):
            parameter.data = parameter.data.to(dtype)

    def forward(
        self,
        pixels: Tensor,
        prompts: Tensor | None = None,
        input_prompts: Tensor | None = None,
        gains: Tensor | None = None,
        trace: list[Tensor] | None = None,
    ) -> Tensor:
        """Map normalised pixels (B, 3, S, S) to features (B, D).

        Deep `prompts` (L, P, D) join each layer's input and their outputs are dropped. Shallow
        `input_prompts` (P, D) join the first layer's and are carried along. With `gains` (L, 2, D),
        the outputs of each layer's two norms are multiplied by 1 + gains. `trace` receives the patch
        tokens (B, N, D) that enter each layer.
        """
        vit = self.vit
        tokens = vit.patch_embed(pixels.to(vit.patch_embed.proj.weight.dtype))
        tokens = vit.norm_pre(vit._pos_embed(tokens))
        patches = slice(vit.num_prefix_tokens, tokens.shape[1])
        if input_prompts is not None:
            joined = input_prompts.to(tokens.dtype).expand(len(tokens), -1, -1)
            tokens = torch.cat([tokens, joined], dim=1)
        pooled = slice(0, 1) if vit.global_pool == "token" else patches
        for layer, block in enumerate(vit.blocks):
            if trace is not None:
                trace.append(tokens[:, patches])
            output_tokens = pooled if block is vit.blocks[-1] else None
            layer_prompts, layer_gains = (None if each is None else each[layer] for each in (prompts, gains))
            tokens = _run_block(block, tokens, layer_prompts, layer_gains, output_tokens)
        features: Tensor = vit.fc_norm(vit.norm(tokens.float()).mean(dim=1))
        return features


def compute_attention_inputs(
    block: Any, tokens: Tensor, gain: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a block's queries, keys and values (B, H, N, D / H) for tokens (B, N, D)."""
    attention = block.attn
    joined = attention.qkv(_apply_gain(block.norm1(tokens), gain)).unflatten(-1, (3, attention.num_heads, -1))
    queries, keys, values = (each.transpose(1, 2) for each in joined.unbind(2))
    return attention.q_norm(queries), attention.k_norm(keys), values


def _run_block(
    block: Any, tokens: Tensor, prompts: Tensor | None, gains: Tensor | None, output_tokens: slice | None
) -> Tensor:
    attention_gain, mlp_gain = (None, None) if gains is None else gains
    queries, token_keys, token_values = compute_attention_inputs(block, tokens, attention_gain)
    keys, values = [token_keys], [token_values]
    if prompts is not None:
        # Their outputs are dropped, so prompts need only keys and values, once for the batch.
        _, prompt_keys, prompt_values = compute_attention_inputs(block, prompts[None].to(tokens.dtype))
        keys.append(prompt_keys.expand(len(tokens), -1, -1, -1))
        values.append(prompt_values.expand(len(tokens), -1, -1, -1))
    if output_tokens is not None:
        tokens, queries = tokens[:, output_tokens], queries[:, :, output_tokens]
    mixed = _compute_attention(queries, keys, values).transpose(1, 2).flatten(2)
    tokens = tokens + block.ls1(block.attn.proj(block.attn.norm(mixed)))
    result: Tensor = tokens + block.ls2(block.mlp(_apply_gain(block.norm2(tokens), mlp_gain)))
    return result


def _apply_gain(tokens: Tensor, gain: Tensor | None) -> Tensor:
    # In bf16, 1 + gain would round a small gain away.
    return tokens if gain is None else torch.addcmul(tokens, tokens, gain.to(tokens.dtype))


def _compute_attention(queries: Tensor, keys: list[Tensor], values: list[Tensor]) -> Tensor:
    """Attend to keys and values (B, H, N, D / H) that come in pieces."""
    if not queries.is_cpu:
        return F.scaled_dot_product_attention(queries, torch.cat(keys, dim=2), torch.cat(values, dim=2))
    # On a CPU two matrix products beat the fused kernel, above all in the backward pass. The softmax
    # is several times faster on whole vectors, so each row is padded with masked keys.
    count, (images, heads, _, width) = sum(piece.shape[2] for piece in keys), queries.shape
    padding = values[0].new_zeros(images, heads, -count % _VECTOR_WIDTH, width)
    mask = F.pad(padding.new_zeros(count), (0, padding.shape[2]), value=-torch.inf)
    all_keys, all_values = (torch.cat([*each, padding], dim=2).flatten(0, 1) for each in (keys, values))
    scores = torch.baddbmm(mask, queries.flatten(0, 1), all_keys.mT, alpha=width**-0.5)
    return (scores.softmax(dim=-1) @ all_values).unflatten(0, (images, heads))
