"""`audit`, `compare` and `watch`. In each, listeners gather evidence, and named rules turn it into findings."""
