"""Chats, whichever API they came by. Start at `model.py`.

A `Conversation` goes in, and a stream of reply events comes out. An API only translates its
requests to the one, and the other to its replies.
"""
