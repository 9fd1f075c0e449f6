"""`audit`, `compare` and `watch`. Listeners gather evidence, and named rules turn it into findings."""
