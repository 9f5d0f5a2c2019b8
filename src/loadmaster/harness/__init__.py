"""The processes of a rehearsal. They run a script, or the workers of `train`, on virtual GPUs."""
