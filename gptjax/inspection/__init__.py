"""`gptjax inspect`: one page that follows a prompt through a model."""
