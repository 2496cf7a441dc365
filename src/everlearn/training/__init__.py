"""Learning one task: `add_task` runs a `TaskTrainer`, then `finalize_task`."""
