"""When to save, the saver, the script's own files, and the check of a resume."""
