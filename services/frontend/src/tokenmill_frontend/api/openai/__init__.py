"""OpenAI's API, with vLLM's extensions: its requests, replies and error objects."""
