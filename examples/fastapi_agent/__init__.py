"""An agent behind FastAPI. It drafts an answer token by token, and a person approves it."""
