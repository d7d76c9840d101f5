"""Where the values of settings come from: the command line, the environment and a YAML file."""
