"""Starting workers, and making sure that they end. torch is imported only to start them."""
