"""Monte Carlo integrals, rejection sampling and the estimators behind expectations."""
