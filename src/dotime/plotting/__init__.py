"""This package draws episodes, suites and leaderboards with matplotlib.

Start at `picture.plot`, which passes its argument on to `episode`, `suite` or `board`.
"""
