"""Proving a machine and its libraries on small random models, with no network."""
