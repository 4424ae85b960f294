"""Pictures and data sets, as people have them."""
