"""Random cases through every front and schedule, against the reference: `python -m stress`."""
