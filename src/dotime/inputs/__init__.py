"""Builds the inputs that models receive, without revealing the answers.

Start with `visibility`, which decides what a model may see. `problem`, `batches` and `features`
present that as one Problem for each episode, as padded arrays, and as a table of features.
"""
