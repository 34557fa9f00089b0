"""What a person sees of a run: metrics, the best epoch, messages and plots."""
