"""The OpenAI-compatible endpoint of `sqs-edge serve`."""
