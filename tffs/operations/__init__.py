"""Work on many files, or across backends."""
