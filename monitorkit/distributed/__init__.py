"""The same numbers on any number of devices: who owns which elements, and how their summaries are pooled."""
