"""What can be wrong with a run, in the words that every command uses. Nothing here imports torch."""
