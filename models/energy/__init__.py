"""Boltzmann machines, and the unit types, samplers and estimators that they are made of."""

from minigrad.models.energy.dbm import DBM
from minigrad.models.energy.dbn import DBN
from minigrad.models.energy.machine import BoltzmannMachine
from minigrad.models.energy.rbm import RBM

__all__ = ["DBM", "DBN", "RBM", "BoltzmannMachine"]
