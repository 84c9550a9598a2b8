"""What users hold: suites, found by name or path."""
