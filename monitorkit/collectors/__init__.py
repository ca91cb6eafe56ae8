"""Collectors reduce the tensors that a source hands them to what the due jobs need, and keep nothing else."""
