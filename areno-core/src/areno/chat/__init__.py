"""This package turns chats into tokens, and replies into reasoning, text and tool calls."""
