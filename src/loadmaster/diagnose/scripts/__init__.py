"""Reading a training script's syntax tree. Nothing is imported or executed."""
