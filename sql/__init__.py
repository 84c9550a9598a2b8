"""The views, one file each. `stored` holds what they are made from."""
