"""Lightning: SaveCheckpoint, for your own Trainer. It opens a Run by itself.

callback  its hooks
ranking   the top k
ending    what a checkpoint from an epoch's end lacks
loop      Lightning's loop over epochs and batches, with a boundary after each step
batches   the seeds, and the position in the data
job       the Run of one fit
state     what that Run saves
unsaved   what a Lightning checkpoint lacks inside an epoch
logs      the loggers' files, and logs.zip
"""

from common.frameworks.lightning.callback import SaveCheckpoint

__all__ = ["SaveCheckpoint"]
