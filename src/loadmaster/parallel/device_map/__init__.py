"""Splitting a model over the GPUs of one process by a device map, so that it computes what it would on one."""
