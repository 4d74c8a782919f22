"""The classification loss that all methods share."""

import torch.nn.functional as F
from torch import Tensor


def compute_task_cross_entropy(
    logits: Tensor, labels: Tensor, first_class: int, smoothing: float = 0
) -> Tensor:
    """Return the cross-entropy over the logits from `first_class` on: the first term of TPPR's Eq. 3.

    A softmax over one logit has no gradient, so a task of one class uses all logits.
    """
    start = first_class if logits.shape[1] - first_class > 1 else 0
    return F.cross_entropy(logits[:, start:], labels - start, label_smoothing=smoothing)
