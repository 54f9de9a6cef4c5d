"""Markov chain Monte Carlo: step functions on lanes, and the driver that tunes and runs them."""
