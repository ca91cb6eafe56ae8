"""Summaries, their merge, and the stats computed from them. Knows nothing of Lightning, Hydra or W&B."""
