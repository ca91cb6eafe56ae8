"""Where tensors come from. `catalog` describes the sources; the other modules read them, a file per kind."""
