"""What is to be computed, as frozen values. Nothing here knows a device or a framework."""
