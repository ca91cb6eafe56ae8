"""Rules, which turn readings into events, and the guards that skip or clip a step on their verdicts."""
