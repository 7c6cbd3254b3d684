"""Both real state machines on a virtual clock, with made-up models. All that comes from here is modelled."""
