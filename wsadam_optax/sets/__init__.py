"""Convex sets and penalties, with projections and proximal maps in a diagonal metric."""
