"""One small task under each framework's own checkpointing, and under ours."""
