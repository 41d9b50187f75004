"""cuDNN's C interface: its sources, their builder, and the planner that they call on a miss."""
