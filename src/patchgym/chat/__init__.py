"""Chat messages to token ids and back: templates, thinking and tool calls."""
