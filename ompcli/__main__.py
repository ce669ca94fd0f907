from ompcli.cli import main

main()
