"""Machine code in this process: its loader, the entry that runs every plan, and the look-up."""
