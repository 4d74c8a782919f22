"""Confusion counts as rows of (true, predicted, images), and as tensors of fixed shape for a secure sum."""

import torch
from torch import Tensor

from fedproj.results.metrics import ANY_OTHER_CLASS
from fedproj.tensors import StateDict

MAX_DENSE_CLASSES = 1000
"""With more classes, a secure sum counts each class's errors, but not which classes were predicted."""


def count_pairs(labels: Tensor, predictions: Tensor) -> Tensor:
    """Return a row for each (label, prediction) that occurs."""
    pairs, counts = torch.stack([labels, predictions], dim=1).unique(dim=0, return_counts=True)
    return torch.cat([pairs, counts[:, None]], dim=1)


def encode_dense_counts(tensors: StateDict, class_count: int) -> StateDict:
    """Convert the `confusion` rows of an evaluation to a matrix."""
    labels, predictions, counts = tensors["confusion"].cpu().unbind(1)
    is_complete = class_count <= MAX_DENSE_CLASSES
    matrix = torch.zeros(class_count, class_count if is_complete else 2, dtype=torch.long)
    columns = predictions if is_complete else (predictions != labels).long()
    return tensors | {"confusion": matrix.index_put_((labels, columns), counts, accumulate=True)}


def decode_dense_counts(total: StateDict) -> StateDict:
    """Invert `encode_dense_counts`."""
    counts = {name: value.round().long() for name, value in total.items()}
    matrix = counts["confusion"]
    labels, columns = matrix.nonzero().unbind(1)
    predictions = columns if len(matrix) <= MAX_DENSE_CLASSES else labels.where(columns == 0, ANY_OTHER_CLASS)
    return counts | {"confusion": torch.stack([labels, predictions, matrix[labels, columns]], dim=1)}
