"""What to minimise: objectives, their gradients and their optima."""
