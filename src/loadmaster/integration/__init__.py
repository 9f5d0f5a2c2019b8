"""One line in place of `from_pretrained`, for a script that keeps its own training loop."""
