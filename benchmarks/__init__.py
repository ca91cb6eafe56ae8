"""Speed and memory targets, each as a ratio to a baseline timed in the same run. Run with `make bench`."""
