"""The HTTP endpoint of `sqs-edge serve`."""
