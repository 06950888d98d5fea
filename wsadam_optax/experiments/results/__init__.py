"""What a sweep produced: scores, tables, figures and files."""
