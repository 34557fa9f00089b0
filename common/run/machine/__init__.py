"""What a job runs on: places, platforms, launchers, ranks, signals and the watchdog."""
