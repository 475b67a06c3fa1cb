"""Checks a node, or every node of a short job, for what would make training fail or crawl."""
