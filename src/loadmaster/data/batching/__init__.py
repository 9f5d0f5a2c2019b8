"""From tokenized examples to each rank's micro-batches."""
