"""One rank's forward pass, loss, backward pass and optimizer step: the tuned path."""
