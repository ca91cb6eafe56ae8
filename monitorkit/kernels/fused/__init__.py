"""The Triton backend. Importing anything below this package imports Triton."""
