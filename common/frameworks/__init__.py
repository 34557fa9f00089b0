"""One thin file per framework: set up the device, capture and restore state."""
