"""Specs and a model to the dispatch table."""
