"""Events and coverage to findings and a verdict, for a live run and for a record alike. Imports no torch."""
