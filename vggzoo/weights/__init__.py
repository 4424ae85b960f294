"""Where weights come from, and how they are fetched and stored."""
