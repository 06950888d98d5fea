"""Methods that adapt to unknown smoothness: accelerated if it is there, and optimal if not."""
