"""One module for each benchmark: what it runs, and the report that it makes of the runs."""
