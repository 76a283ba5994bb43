"""The pages. Each is built by a function from a request's `Scope` and query arguments."""
