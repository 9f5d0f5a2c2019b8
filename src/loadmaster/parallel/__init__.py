"""Carrying out a layout on torch's own engines. Each loads only its rank's part of the model."""
