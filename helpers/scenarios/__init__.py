"""One module per forum thread: flags in, measured outcome out. Nothing here draws."""
