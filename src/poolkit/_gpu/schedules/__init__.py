"""The ways to run a pass on a GPU. Each schedule's file has the name that `explain` prints."""
