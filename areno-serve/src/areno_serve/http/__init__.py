"""The OpenAI, Responses and Anthropic APIs."""
