"""Plain values with no I/O: episodes, interventions and the facts about them."""
