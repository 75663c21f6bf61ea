"""The training loop, and what it needs: batches, schedules, checkpoints and MPI."""
