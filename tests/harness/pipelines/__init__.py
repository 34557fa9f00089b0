"""The second oracle: generated data pipelines, each read by a plain program and by one that uses us.

The numbers may differ between the two. What `meaning` lists may not. Only documented names are used, so this
also runs on an earlier release.
"""
