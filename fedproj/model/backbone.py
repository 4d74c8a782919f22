"""A frozen image encoder as a function of learnt weights: pixels in, features out.

Dimensions, here and throughout: B images, N tokens, P prompts, L layers, H attention heads, D the
backbone's width, W the width of the features, C classes.

The weights hold the tensors of any adapters, and optionally `readout.layers` (K): the layers whose pooled
patch tokens join the features. Each block is then standardised, and W = (1 + K) D.
"""

import contextlib
import copy
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedproj.errors import FedprojError, get_first_line
from fedproj.model.adapters import ForwardPass, prepare_forward_pass
from fedproj.model.hardware import Hardware
from fedproj.model.int8 import use_int8
from fedproj.model.pretrained import SCRATCH, compute_fingerprint, load_pretrained
from fedproj.model.vit import PromptedViT, is_plain_vit
from fedproj.model.weight_files import PretrainedModel
from fedproj.tensors import StateDict, seed_global_generator

INFERENCE_BATCH_SIZE = 32


class Backbone:
    """Any pretrained image encoder, on a device. It holds nothing that is learnt."""

    is_plain_vit = False

    def __init__(self, name: str, pretrained: PretrainedModel, hardware: Hardware) -> None:
        self.name, self.hardware, self.device = name, hardware, hardware.device
        self.image_size, self.mean, self.std = pretrained.image_size, pretrained.mean, pretrained.std
        self.fingerprint = compute_fingerprint(pretrained)
        self._fixed_shape, self._threads = pretrained.fixed_shape, threading.local()
        self._mean, self._std = (
            torch.tensor(each, device=self.device).view(3, 1, 1) for each in (self.mean, self.std)
        )
        self._template = self._wrap_module(pretrained.module)
        modules = dict(self._template.named_modules())
        self.batch_norms = [
            name for name, each in modules.items() if isinstance(each, nn.modules.batchnorm._BatchNorm)
        ]
        self.linear_layers = [name for name, each in modules.items() if isinstance(each, nn.Linear)]
        self.called_layers: set[str] = {*self.linear_layers}
        """The linear layers that are called as modules. Of the others, a model reads only the weights."""
        self.width = self.depth = 0
        """D, and the number of layers whose patch tokens can be traced, which may be 0."""
        self._prepare_template()
        self._template.to(self.device)

    @property
    def module(self) -> Any:
        """This thread's copy of the encoder. Copies share tensors, but not hooks or replaced weights."""
        if not hasattr(self._threads, "module"):
            tensors = itertools.chain(self._template.parameters(), self._template.buffers())
            self._threads.module = copy.deepcopy(self._template, {id(each): each for each in tensors})
        return self._threads.module

    def select_readout(self, count: int) -> StateDict:
        """Select up to `count` layers, at 9, 7, 5 and 3 twelfths of the depth, for the readout."""
        layers = [self.depth * twelfths // 12 for twelfths in (9, 7, 5, 3)[:count] if self.depth]
        return {"readout.layers": torch.tensor(layers, dtype=torch.long)}

    def get_feature_width(self, weights: StateDict) -> int:
        """Return W."""
        return self.width * (1 + len(weights.get("readout.layers", ())))

    def load_trainable_weights(self, generator: torch.Generator) -> StateDict:
        """Return an fp32 copy of the parameters and batch statistics. Untrained ones follow `generator`."""
        with seed_global_generator(generator):
            module = self._wrap_module(load_pretrained(self.name, self.image_size).module)
        parameters = dict(module.named_parameters())
        return {
            name: value
            for name, value in module.state_dict().items()
            if name in parameters or is_batch_statistic(name)
        }

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert images (B, 3, h, w), bytes or floats in [0, 1], to normalised pixels of `image_size`."""
        images = images.to(self.device, non_blocking=True)
        if images.dtype == torch.uint8:
            images = images / 255
        if images.shape[-1] != self.image_size:
            images = F.interpolate(images, self.image_size, mode="bilinear")
        return (images - self._mean) / self._std

    def denormalize_pixels(self, pixels: Tensor) -> Tensor:
        """Undo the normalisation, and clip to [0, 1]."""
        return (pixels * self._std + self._mean).clamp(0, 1)

    def extract_features(
        self, weights: StateDict, pixels: Tensor, trace: list[Tensor] | None = None, *, training: bool = False
    ) -> Tensor:
        """Return fp32 features (B, W). `trace` receives the patch tokens (B, N, D) that enter each layer.

        With `training`, BatchNorm layers whose statistics are in `weights` use and update batch statistics.
        """
        layers = weights["readout.layers"].tolist() if "readout.layers" in weights else None
        if layers and trace is None:
            trace = []
        module, forward = self.module, prepare_forward_pass(self, weights)
        if self.name == SCRATCH and not forward.weights:
            raise FedprojError(f"{SCRATCH} has random weights, so it needs adapter=full to train them")
        with contextlib.ExitStack() as stack:
            for name, hook in forward.hooks:
                stack.enter_context(module.get_submodule(name).register_forward_hook(hook))
            for name in self.batch_norms:
                module.get_submodule(name).train(training and f"{name}.running_mean" in forward.weights)
            features = self._run_module(module, pixels, forward, trace).float()
        if layers is None:
            return features
        blocks = [features, *(_pool_patches(trace[layer]) for layer in layers if trace)]
        return F.layer_norm(torch.stack(blocks, dim=1), [self.width]).flatten(1)

    @torch.no_grad()
    def infer_features(self, weights: StateDict, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the features of each batch of images, without gradients."""
        for images in batches:
            yield self.extract_features(weights, self.normalize_images(images))

    def _wrap_module(self, module: nn.Module) -> nn.Module:
        return module

    def _run_module(
        self, module: Any, pixels: Tensor, forward: ForwardPass, trace: list[Tensor] | None
    ) -> Tensor:
        prefix_count = getattr(module, "num_prefix_tokens", 0)
        with contextlib.ExitStack() as stack, self.hardware.autocast():
            if trace is not None and self.depth:
                for block in module.blocks:
                    hook = block.register_forward_pre_hook(lambda _, x: trace.append(x[0][:, prefix_count:]))
                    stack.enter_context(hook)
            return _pool_output(
                torch.func.functional_call(module, forward.weights, self._resize_input(pixels)), module
            )

    def _resize_input(self, pixels: Tensor) -> Tensor:
        return F.interpolate(pixels, self._fixed_shape, mode="bilinear") if self._fixed_shape else pixels

    @torch.no_grad()
    def _prepare_template(self) -> None:
        """Pass one image, to measure the width and to find which layers are called and with what."""
        module: Any = self._template
        blocks = getattr(module, "blocks", ())
        blocks = [*blocks] if isinstance(blocks, nn.Sequential | nn.ModuleList) else []
        inputs: dict[nn.Module, Any] = {}
        with contextlib.ExitStack() as stack:
            for layer in (*blocks, *map(module.get_submodule, self.linear_layers)):
                stack.enter_context(layer.register_forward_pre_hook(lambda each, x: inputs.update({each: x})))
            try:
                output = module(self._resize_input(torch.zeros(1, 3, self.image_size, self.image_size)))
            except (RuntimeError, AssertionError, ValueError) as error:
                raise FedprojError(
                    f"backbone {self.name!r} does not accept image-size={self.image_size}: "
                    f"{get_first_line(error)}"
                ) from error
        self.width = _pool_output(output, module).shape[1]
        self.called_layers = {name for name in self.linear_layers if module.get_submodule(name) in inputs}
        shapes: set[Any] = {getattr((inputs.get(block) or [None])[0], "shape", ()) for block in blocks}
        if len(shapes) == 1 and len(shape := shapes.pop()) == 3 and shape[2] == self.width:
            patch_count = shape[1] - getattr(module, "num_prefix_tokens", 0)
            self.depth = len(blocks) if math.isqrt(patch_count) ** 2 == patch_count else 0


class ViTBackbone(Backbone):
    """A plain ViT, which takes prompts and gains and runs on the fast path."""

    is_plain_vit = True

    def _wrap_module(self, module: nn.Module) -> nn.Module:
        return PromptedViT(module).eval()

    def _run_module(
        self, module: Any, pixels: Tensor, forward: ForwardPass, trace: list[Tensor] | None
    ) -> Tensor:
        arguments = forward.arguments | {"trace": trace}
        if not forward.weights:
            return module(pixels, **arguments)
        with self.hardware.autocast():
            return torch.func.functional_call(module, forward.weights, pixels, arguments)

    def _prepare_template(self) -> None:
        module: Any = self._template
        self.width, self.depth = module.vit.num_features, len(module.vit.blocks)
        module.cast_weights(self.hardware.dtype)
        if self.width >= self.hardware.min_int8_width:
            use_int8(module)


def create_backbone(name: str, image_size: int | None, hardware: Hardware) -> Backbone:
    """Load the backbone `name`, on the fast path if it is a plain ViT."""
    pretrained = load_pretrained(name, image_size)
    return (ViTBackbone if is_plain_vit(pretrained.module) else Backbone)(name, pretrained, hardware)


load_backbone = functools.lru_cache(maxsize=2)(create_backbone)
"""`create_backbone`, once for each process."""


def is_batch_statistic(name: str) -> bool:
    """Say whether a tensor is one of BatchNorm's running statistics, which are measured and not learnt."""
    return name.endswith((".running_mean", ".running_var"))


def _pool_output(output: Any, module: nn.Module) -> Tensor:
    """Reduce an output to (B, D). Encoders that have no pooling return tokens or feature maps."""
    output = output[0] if isinstance(output, tuple | list) else output
    if output.ndim == 4 and getattr(module, "output_fmt", "NCHW") != "NHWC":
        output = output.movedim(1, -1)
    return output if output.ndim == 2 else output.flatten(1, -2).mean(dim=1)


def _pool_patches(patches: Tensor) -> Tensor:
    """Average patch tokens (B, N, D) under a sine window, since subjects tend to be central."""
    side = math.isqrt(patches.shape[1])
    window = torch.sin(torch.pi * (torch.arange(side, device=patches.device) + 0.5) / side)
    return torch.outer(window, window).flatten() @ patches.float() / window.sum() ** 2
