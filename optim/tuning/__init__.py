"""Search over hyperparameters: the loop of trials, its ranges, its surrogate and its log."""
