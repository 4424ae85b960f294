"""Perceptual losses and metrics, and the job that compares pictures with them."""
