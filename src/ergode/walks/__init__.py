"""Self-avoiding walks: exact counts, exact samples of short walks, and pivots for long ones."""
