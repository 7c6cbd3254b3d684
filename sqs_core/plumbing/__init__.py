"""What the commands and the servers share, and has nothing to do with speculation."""
