"""Devices, and which of them a run may use. Nothing here imports torch or creates a CUDA context."""
