"""The APIs without HTTP. Each has a folder, and the modules here are what they all share."""
