"""What a model is before it is loaded, and how LoRA, quantization and precision change it."""
