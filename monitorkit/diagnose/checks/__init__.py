"""The doctor's checks, by what they look at. `base.py` says what a check is."""
