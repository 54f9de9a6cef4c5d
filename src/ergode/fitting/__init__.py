"""Estimating parameters from a likelihood."""
