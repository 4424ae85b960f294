"""The command line, a file a command: parse, call the library, print. Heavy imports wait until a command runs."""
