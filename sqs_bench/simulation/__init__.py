"""Both real state machines on a virtual clock. All that comes from here is modelled."""
