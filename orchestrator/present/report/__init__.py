"""The report: results -> points -> answers, charts and tables -> HTML or Markdown."""
