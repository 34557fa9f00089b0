"""Lightning: SaveCheckpoint, for your own Trainer. It needs no Run.

callback  ranks the epochs, and resumes exactly from an epoch's end
writer    writes the checkpoints from a thread
archive   packs and delivers logs.zip, and fetches it again
"""

from common.frameworks.lightning.callback import SaveCheckpoint

__all__ = ["SaveCheckpoint"]
