"""The data code that only one of the scripts needs, and what those readers share."""
