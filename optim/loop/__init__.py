"""The training loop, `train`, and its parts: batches, schedules, checkpoints and MPI."""
