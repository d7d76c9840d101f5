"""Reading a checkpoint's weights, and quantising them or unpacking those that already are."""
