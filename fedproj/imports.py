"""Importing torch and timm, which is most of the start-up of every process."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def accelerate_imports() -> Iterator[None]:
    """Speed up the first import of torch, in a process that fedproj owns.

    It creates a million long-lived objects, which the garbage collector would scan repeatedly. It also
    holds the interpreter lock while another thread may be starting Ray.
    """
    if "torch" in sys.modules:
        yield
        return
    interval = sys.getswitchinterval()
    sys.setswitchinterval(interval / 50)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # else Triton's bindings report frozen objects as leaks at exit
        gc.enable()
        sys.setswitchinterval(interval)
