"""Making episodes from files, tables, arrays and a built-in simulation."""
