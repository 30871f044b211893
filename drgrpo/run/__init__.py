"""What surrounds the training loop: the run's folder, checkpoints, logs, display and signals."""
