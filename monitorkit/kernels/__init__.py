"""Tensors to summaries. Knows nothing of Lightning, Hydra or W&B."""
