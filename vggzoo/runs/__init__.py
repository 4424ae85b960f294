"""A run's folder: who may write to it, and the rows computed into it."""
