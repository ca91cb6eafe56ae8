"""What is kept for when something goes wrong, which events become incidents, and their files."""
