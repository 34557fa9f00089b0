"""Stand-ins for what cannot run on a plain machine: moxing and the accelerators."""
