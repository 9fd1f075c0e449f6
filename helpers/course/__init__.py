"""Exercise checks, editions and the command line."""
