"""Measuring: the real training step, traced with no weights."""
