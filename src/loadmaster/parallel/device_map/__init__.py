"""Loading weights and adapters straight to the device that owns them."""
