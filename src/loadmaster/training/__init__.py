"""A run: the driver that checks, starts and publishes it, and the workers that train."""
