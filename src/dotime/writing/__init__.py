"""Writes suites to folders and URLs, and downloads published suites into the cache.

Start with `writer`, which turns `parts` into a suite at a `destination`. `simulated` adds resumable
builds from a simulator, and `download` fetches the published suites.
"""
