"""Chats, whichever API they came by: a conversation goes in, and reply events come out."""
