"""Whether a resume is exact. Only rank 0 checks, and a difference never ends training.

resume       follows a job, and says whether its resume is checked, unchecked or not exact
steps        records some steps after each save, and compares them after a restart
known        what makes a run differ without any repeated step: other data, another machine, lost state
digests      of the parts of the state
environment  what a job runs on
"""
