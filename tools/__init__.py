"""Commands for people who write their own scripts."""
