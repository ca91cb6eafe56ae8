"""Reading a run's record. Imports no torch."""
