"""`gptjax serve`: OpenAI's completion and chat interface, over one batch that never stops."""
