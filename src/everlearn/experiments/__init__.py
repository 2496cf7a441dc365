"""Method comparisons over a task sequence, and the experiments of the AFA paper."""
