"""Series on arrays: stationary Gaussian processes and the statistics of observed paths."""
