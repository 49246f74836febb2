"""From the records of a study to its tables, figures, page and terminal summary."""
