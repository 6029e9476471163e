"""Python file objects over the backends' files."""
