"""Stand-ins for accelerators. Each changes its framework for good, so only a child process may use one."""
