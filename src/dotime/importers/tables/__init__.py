"""Users' own tables: reading them as people save them, and building episodes from them."""
