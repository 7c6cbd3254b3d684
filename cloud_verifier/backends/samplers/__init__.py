"""From logits to `Draws`: in numpy, which is the reference, and for a whole pass at once on a device."""
