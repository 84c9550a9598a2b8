"""The published DoTime suites: where they are, and what they leave unsaid or get wrong."""
