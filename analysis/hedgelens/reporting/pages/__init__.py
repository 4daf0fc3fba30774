"""The Markdown of figures, tables, the report and the Check page."""
