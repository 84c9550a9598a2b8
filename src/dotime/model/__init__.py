"""Plain values with no I/O: episodes, interventions and scenarios."""
