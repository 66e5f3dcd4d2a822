"""The command line: parse the flags, call the library and print the result."""
