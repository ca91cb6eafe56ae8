"""Running a step again to see what it does: the autopsy of a failed one, and the doctor's checks."""
