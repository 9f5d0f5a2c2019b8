"""Pipeline parallelism on an unmodified model, for micro-batches of any shape."""
