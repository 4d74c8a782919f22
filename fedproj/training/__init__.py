"""Local training: the loop, its optimisers, the classification loss and augmentation."""
