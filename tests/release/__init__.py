"""What release e16f598 offers, held against today's code. `freeze.py` made the frozen files."""
