"""One pass over memory as data: its dimensions, its operands and what a rule must offer."""
