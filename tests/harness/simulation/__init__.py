"""A seeded simulation of several jobs on one run. It drives the real protocol over stores in memory."""
