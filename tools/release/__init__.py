"""Building and releasing the packages, and writing the generated files that they are held to."""
