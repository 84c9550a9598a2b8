"""Scoring is one line: adapters -> predictions -> metrics -> results -> leaderboard.

`evaluation` feeds it from a model through the `runner`, and `self_reported` from a table.
"""
