"""Tools for real training: the rank launcher, GradNorm and accumulation. They need only torch."""
