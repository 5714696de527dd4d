"""A run's records as a table and an HTML page."""

from sentei.report.page import as_html, write_report
from sentei.report.summary import Figure
from sentei.report.table import as_table, as_text, empty_table

__all__ = ["Figure", "as_html", "as_table", "as_text", "empty_table", "write_report"]
