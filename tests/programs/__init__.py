"""Programs under test, each complete in one place."""
