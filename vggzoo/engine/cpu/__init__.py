"""The tuned CPU path: Winograd convolutions and sparse fc layers, compiled by Numba for this processor."""
