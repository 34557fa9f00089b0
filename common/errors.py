"""Failures that end a job with one sentence and no traceback."""


class JobError(Exception):
    """The job cannot go on."""

    status = 1


class UserError(JobError):
    """Bad settings or data. The message names what is wrong and says how to fix it."""

    status = 2


class StoreError(JobError):
    """A store did not do what was asked, even after retries."""


class ReplacedError(JobError):
    """A later job has claimed the run, so this one must change nothing more."""


class NonFiniteError(JobError):
    """A tensor holds NaN or infinity. The message is its name."""


class DivergedError(JobError):
    """Training has made a loss or a weight infinite or NaN."""


def error_with_status(text: str, status: int) -> JobError:
    """Another rank's failure, as this rank's own."""
    return UserError(text) if status == UserError.status else JobError(text)
