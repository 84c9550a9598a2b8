"""The published DoTime suites: how to find, download and correctly read them.

`registry.py` lists the releases, and `fetch.py` downloads them. `conventions.py` infers what their
files do not state, and `errata.py` lists their graphs and known problems.
"""
