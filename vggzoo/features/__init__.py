"""Appendix B: descriptors, and linear SVMs on them."""
