"""The parts that need PyTorch. They import it, so other modules import them only when called."""
