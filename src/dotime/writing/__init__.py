"""Writing suites, in a folder or at a URL, and putting them in place."""
