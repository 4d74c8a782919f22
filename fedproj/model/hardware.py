"""The device and the precision that suit this machine."""

import math
import os
import re
from dataclasses import dataclass

import torch

from fedproj.cores import count_usable_cores
from fedproj.errors import FedprojError, get_first_line

# On a CPU, torch keeps a compiled kernel for each of up to 1,024 shapes, and batches vary in size.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "128")

_INT8_WIDTHS = {"auto": 384, "int8": 0}  # in a narrow backbone, rounding takes most of what it saves


@dataclass(frozen=True)
class Hardware:
    """Where a backbone runs, and the type of its arithmetic."""

    device: torch.device
    dtype: torch.dtype
    min_int8_width: float = math.inf
    """Backbones of this width or more take a training step's frozen products in 8-bit integers."""

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"

    @property
    def float64_device(self) -> torch.device:
        """The device for sums in float64, a type that MPS does not have."""
        return torch.device("cpu") if self.device.type == "mps" else self.device

    def move_tensors(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Move tensors to `device`, and those of type float64 to `float64_device`."""
        return {
            name: value.to(self.float64_device if value.dtype == torch.float64 else self.device)
            for name, value in tensors.items()
        }

    def autocast(self) -> torch.autocast:
        """Run layers that are being trained, whose weights stay fp32, in this precision."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    """Prefer CUDA, and bf16 wherever the chip has instructions for it."""
    if torch.get_num_threads() > count_usable_cores():  # torch ignores a CPU quota
        torch.set_num_threads(count_usable_cores())
    if device == "auto" or device.startswith("cuda"):
        device = next((f"cuda:{index}" for index in find_gpus(device)), "cpu")
    try:
        chosen = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise FedprojError(f"cannot use device {device!r}: {get_first_line(error)}") from error
    half = _has_fast_bf16(chosen) if precision == "auto" else precision != "fp32"
    if chosen.type == "cuda" and not half:  # cuDNN's convolutions use TF32 by default
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    has_int8 = half and chosen.type == "cpu" and torch.cpu._is_vnni_supported()
    min_int8_width = _INT8_WIDTHS.get(precision, math.inf) if has_int8 else math.inf
    return Hardware(chosen, torch.bfloat16 if half else torch.float32, min_int8_width)


def find_gpus(device: str) -> list[int]:
    """Return the indices of the GPUs that `auto`, `cuda` or `cuda:N` may use. Only `auto` may have none."""
    present = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    requested = [index for index in present if device in ("auto", "cuda", f"cuda:{index}")]
    supported = [index for index in requested if _has_kernels(index)]
    if supported or device == "auto":
        return supported
    if not requested:
        raise FedprojError(f"cannot use device {device!r}: torch sees {len(present)} CUDA devices")
    major, minor = torch.cuda.get_device_capability(requested[0])
    raise FedprojError(
        f"cannot use device {device!r}: it has compute capability {major}.{minor}, and torch "
        f"{torch.__version__} is built for {', '.join(torch.cuda.get_arch_list())}"
    )


def _has_kernels(index: int) -> bool:
    """Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on all later GPUs."""
    capability = torch.cuda.get_device_capability(index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(  # a ROCm build lists no such targets
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    )


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
