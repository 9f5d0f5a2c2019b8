"""From files to micro-batches: read, recognise, tokenize, store, order, divide and collate."""
