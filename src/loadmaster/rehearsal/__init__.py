"""Running an unmodified script on virtual GPUs, without harm."""
