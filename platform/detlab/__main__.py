from detlab.cli.main import main

main()
