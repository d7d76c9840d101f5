"""Start-up: from a configuration to a loaded model that is ready to run steps."""
