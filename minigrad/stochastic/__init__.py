"""Stochastic units and their gradient estimators."""
