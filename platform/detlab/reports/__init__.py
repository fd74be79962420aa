"""A comparison as tables, a CSV file and an HTML report."""
