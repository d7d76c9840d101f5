"""Renders a chat with the model's chat template. Start at `renderer.py`.

Two things are added to what transformers does. If the template would refuse or drop a part of the
chat, the chat is rewritten until all of it is shown. And text in the chat that spells a control
token is escaped, so that only the template can write control tokens.
"""
