"""How a job begins: its command, what it inherits, the plan, and the takeover of the run."""
