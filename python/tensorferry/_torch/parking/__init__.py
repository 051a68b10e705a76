"""The parts of `park` and `region` that need PyTorch."""
