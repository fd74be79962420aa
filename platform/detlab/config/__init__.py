"""The training config: its schema, and its resolution from recipes, files and overrides."""
