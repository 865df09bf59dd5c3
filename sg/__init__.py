"""Synthetic gradients and decoupled training for PyTorch."""
