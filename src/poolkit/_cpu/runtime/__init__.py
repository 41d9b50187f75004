"""Loads machine code into this process, and runs it on threads."""
