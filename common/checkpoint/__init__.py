"""Checkpoints, and everything in a run's folder that is made from them.

record     what a checkpoint says about its run
parts      the five parts of that, each with one owner
command    what makes two starts the same command
manifest   the stored format: names, manifests and checksums
shards     the files that each rank stores by itself
owned      which files are a run's
stored     what one place holds under a run's name
newest     chooses the newest checkpoint among the places, and downloads or links it
rollback   chooses an older checkpoint for --resume_from
embedded   the settings that a weights file carries
claims     which job owns the run, and each job's status file
ended      the mark that a run's script has reached its end
results    says which files and checkpoints should exist for the newest checkpoint
publish    makes one place match that
delete     deletes the files that are no longer wanted
manager    commits a checkpoint, then publishes and uploads it in a safe order
earlier_*  what only the runs of earlier releases need
"""
