"""What the settings are: their names, types, defaults and descriptions."""
