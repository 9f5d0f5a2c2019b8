"""What a pretrained model says of itself before its weights are read: its files, config and tokenizer."""
