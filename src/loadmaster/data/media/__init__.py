"""Images and audio clips: finding, decoding and processing them."""
