"""The trainer and the training loop. Nothing here depends on which method is running."""
