"""What CPU kernels are made of: explicit vectors, and a team of threads."""
