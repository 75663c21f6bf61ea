"""Boltzmann machines, and the unit types, samplers and estimators that they are made of.

The methods are in rbm.py, dbm.py, samplers.py and partition.py. Read those first.
"""

from minigrad.models.energy.dbm_fitting import DBM
from minigrad.models.energy.dbn import DBN
from minigrad.models.energy.rbm_fitting import RBM
from minigrad.models.energy.variational import BoltzmannMachine

__all__ = ["DBM", "DBN", "RBM", "BoltzmannMachine"]
