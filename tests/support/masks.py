"""The recognition of masked values."""

import torch


def is_uniform(tensors):
    """Plain fixed-point sums here are far below 2^48, which one uniform value in 2^15 is."""
    values = torch.cat([each.flatten() for each in tensors.values()])
    return (
        values.dtype == torch.int64
        and (values.double().abs() < 2.0**48).sum() <= min(2, len(values) - 1) + len(values) / 1000
    )
