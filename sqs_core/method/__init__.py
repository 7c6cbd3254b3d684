"""The maths of docs/method.md, in numpy, with no I/O and no clock."""
