from cloud_verifier.cli import main

main()
