"""Boltzmann machines, and the unit types, samplers and estimators that they are made of."""

from minigrad.models.energy.rbm import RBM

__all__ = ["RBM"]
