"""The Manager's helpers for the training loop: the core's Runtime, metrics, and TensorBoard."""
