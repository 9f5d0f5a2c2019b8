"""Reading logs: as a stream, through colour codes, progress bars and rank prefixes."""
