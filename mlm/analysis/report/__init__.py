"""One HTML page about some runs. It holds all that it shows, and no script."""

from mlm.analysis.report.page import report

__all__ = ["report"]
