"""`audit`, `compare` and `watch`: diagnostics for your own model. They need only torch."""
