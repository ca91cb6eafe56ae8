"""`monitorkit selftest`: whether monitorkit is right on this machine, and what it costs there."""
