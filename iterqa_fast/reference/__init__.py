"""The definition of each op, in plain differentiable PyTorch on padded, batch-first tensors."""
