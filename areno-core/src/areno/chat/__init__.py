"""Chat formats: messages to tokens, and replies to reasoning, text and tool calls."""
