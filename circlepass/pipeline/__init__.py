"""One run from end to end."""

from circlepass.pipeline.job import Job, target_of
from circlepass.pipeline.run import run_job

__all__ = ["Job", "run_job", "target_of"]
