"""Appendix A: a box for each class, from a regressor that runs where the classifier does."""
