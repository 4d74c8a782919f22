"""Imported into a run's processes, this logs when each is in the model's arithmetic."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fedproj.methods.generator import ImageGenerator
from fedproj.model.backbone import Backbone

_ARITHMETIC = [
    (Backbone, "extract_features"),
    (ImageGenerator, "forward"),
    (torch.Tensor, "backward"),
    (torch.optim.Adam, "step"),
    (torch.linalg, "eigh"),
]
_LOG = Path(os.environ["STOPWATCH"], str(os.getpid())).open("a", buffering=1)  # noqa: SIM115


def _add_timing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        start_time = time.time()
        result = function(*arguments, **options)
        print(start_time, time.time(), torch.get_num_threads(), file=_LOG)
        return result

    return run


for _owner, _name in _ARITHMETIC:
    setattr(_owner, _name, _add_timing(getattr(_owner, _name)))
