"""Section 3.1: recipes, the input pipeline, and the loop that runs a chain of stages."""
