"""An accelerator without float64, as MPS is. Its tensors report the meta device and compute on the CPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
_TRANSFERS = (torch.ops.aten.copy_.default, torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default)


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, content):
        if content.dtype == torch.float64:
            raise TypeError("this device has no float64")
        tensor = cls._make_wrapper_subclass(
            cls, content.shape, strides=content.stride(), dtype=content.dtype, device=DEVICE
        )
        tensor.content = content
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run_on_cpu(function, args, kwargs or {})


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run_on_cpu(function, args, kwargs or {})


class FunctionMode(TorchFunctionMode):
    """Handles the calls that bypass the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if function is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        return function(*args, **kwargs)


def _run_on_cpu(function, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    on_device = [each for each in tensors if isinstance(each, DeviceTensor)]
    if on_device and function not in _TRANSFERS and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"{function} was given tensors on two devices")
    target = kwargs.get("device") or (DEVICE if on_device else CPU)
    cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda each: each.content, (args, kwargs))
    result = function(*cpu_args, **cpu_kwargs | ({"device": CPU} if kwargs.get("device") else {}))
    originals = {id(getattr(each, "content", each)): each for each in tensors}

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        return (
            originals[id(value)]
            if id(value) in originals
            else DeviceTensor(value)
            if target == DEVICE
            else value
        )

    return tree_map(wrap, result)
