"""LoRA: holding adapters in slots, and applying each to its own rows of a batch."""
