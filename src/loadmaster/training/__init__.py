"""A run: the parent that checks, starts and publishes it, and the workers that train."""
