"""What a run did and what a model holds, as text, JSON and HTML."""

from circlepass.report.report import Report, Summary, make_report

__all__ = ["Report", "Summary", "make_report"]
