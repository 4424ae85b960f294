"""The paper's ways of testing a classifier (section 3.2)."""
