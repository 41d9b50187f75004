"""The CPU: its instruction sets, schedules and threads."""
