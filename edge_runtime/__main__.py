from edge_runtime.cli import main

main(prog_name="sqs-edge")
