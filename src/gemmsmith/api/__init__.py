"""The public functions. Each checks its arguments and builds a program."""
