"""`make gpu`: checks and measures the product on a GPU within a time budget, and writes a report as it goes."""
