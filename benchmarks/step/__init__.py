"""The memory and the time of `train_step`, by the compilers and in real runs."""
