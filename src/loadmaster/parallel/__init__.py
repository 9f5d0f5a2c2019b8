"""Carrying out parallel degrees on one device mesh, with torch's own DDP, FSDP2 and pipeline schedules."""
