"""OpenAI's protocol: the bodies that it takes, and the replies and events that it gives."""
