"""Deciding how devices carry out a job."""
