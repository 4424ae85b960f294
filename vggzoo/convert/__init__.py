"""Weights coming in from other frameworks, and going out to ONNX and the Hub."""
