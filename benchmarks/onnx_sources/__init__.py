"""Benchmarks of PyTorch sources. `small_models`, `planting` and `bare_diff` run in the Python of the torch runtime."""
