"""Models from transformers. Importing it takes seconds, so a run with a factory never comes here."""
