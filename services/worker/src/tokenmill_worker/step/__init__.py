"""Running the steps that the engine sends."""
