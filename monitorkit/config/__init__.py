"""YAML or plain dicts to frozen, validated specs. Imports no torch."""
