"""The built-in plugin, registered through the same entry point as anybody's."""
