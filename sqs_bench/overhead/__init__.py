"""Times what the verifier itself adds to a pass: `python -m sqs_bench.overhead`."""
