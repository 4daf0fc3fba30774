"""Results as findings, figures, tables and pages."""
