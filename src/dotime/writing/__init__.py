"""Writing suites. Start at `writer.py`. `download.py` fetches the published ones."""
