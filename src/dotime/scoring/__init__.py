"""Scoring models and predictions, without showing them the answers."""
