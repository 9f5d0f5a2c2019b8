"""Starting workers and scripts, and making sure that they end."""
