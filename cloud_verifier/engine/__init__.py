"""What goes into each pass, and what comes of it. Nothing here has a socket, a thread or a clock."""
