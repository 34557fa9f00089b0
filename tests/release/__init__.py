"""What earlier releases stored and offered, held against today's code."""
