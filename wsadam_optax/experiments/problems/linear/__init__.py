"""Linear models with certified optima."""
