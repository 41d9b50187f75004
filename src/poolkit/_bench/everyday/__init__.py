"""The everyday suite: problems drawn at random, each beside the obvious ways to solve it."""
