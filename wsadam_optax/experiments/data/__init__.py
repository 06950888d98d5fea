"""Data sets: LIBSVM files, and their downloads."""
