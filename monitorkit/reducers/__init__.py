"""Reducers turn tensors into small results, one kind each: summaries, channels, features and so on."""
