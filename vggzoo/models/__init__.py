"""The network, built from a spec."""
