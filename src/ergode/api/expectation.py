"""Expectations over a model's paths."""

from ergode.api.simulation import Simulation


class Expectations(Simulation):
    pass
