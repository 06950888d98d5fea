"""Training over seeds and a grid."""
