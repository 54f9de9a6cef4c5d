"""Lanes, vector math, random streams, compile targets and the runner."""
