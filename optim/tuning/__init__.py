"""Hyperparameter search: `search`, its ranges, its Gaussian process and its log of trials."""
