from loopgrad.cli import main

main()
