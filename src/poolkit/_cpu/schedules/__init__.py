"""The ways to run a pass on a CPU. Each schedule's file has the name that `explain` prints."""
