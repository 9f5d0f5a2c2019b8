"""From a conversation to text, through a chat template."""
