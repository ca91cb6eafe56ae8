"""Running a plan: what is due, the programs that read it, and saved state. It ends at reports and events."""
