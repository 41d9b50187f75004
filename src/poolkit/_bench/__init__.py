"""The benchmark: poolkit and its peers beside the time of a plain copy."""
