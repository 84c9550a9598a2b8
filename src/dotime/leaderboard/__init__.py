"""This package ranks models, and writes the ranking as a table for a paper.

Start at `ranking.compare`. It groups results by suite (`entries`), chooses the metrics
(`metric_choice`), aligns the models' scores unit by unit (`pairing`), and computes scores and
intervals (`standings`). `paper_table.format_table` writes the result as Markdown or LaTeX.

In this package and in `scoring.breakdown`, a cell is one combination of the values that results are
broken down by, such as one structure.
"""
