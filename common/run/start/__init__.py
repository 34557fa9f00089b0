"""How a job begins: scan, decide from values, claim, restore.

lookup       scans what the save name and the load name hold
inherited    the stored settings that the job takes, before the script reads its data
differences  how a stored run differs from this command, once the data and the model are known
decision     the table that says whether to start, resume, load or refuse
plan         makes the record that the job begins with, and changes no file
takeover     claims the run
restoring    puts every rank in the planned state
script       the code of the job
own_flags    the settings of a script that has its own
scan_cache   what `run.remember` keeps
"""
