"""What a model may see."""
