"""From a record to an example: its turns, its tools and its attachments."""
