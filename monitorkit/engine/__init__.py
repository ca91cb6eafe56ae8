"""Running a plan, for any training loop: what is due, the programs that read it, and saved state."""
