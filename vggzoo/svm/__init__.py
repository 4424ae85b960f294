"""A linear SVM on rows of numbers, and its cross-validation. Nothing here knows of pictures."""
