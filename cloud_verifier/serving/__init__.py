"""The engine as a service: routes, sockets, threads, limits, metrics and logs."""
