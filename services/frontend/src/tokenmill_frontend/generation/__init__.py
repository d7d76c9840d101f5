"""The one path from prompts to text that every API uses. It knows no HTTP and no wire format."""
