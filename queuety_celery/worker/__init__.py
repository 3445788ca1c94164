"""What a worker does with a message: it claims the job, calls the handler, and commits the result."""
