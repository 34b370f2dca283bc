from purgeline.cli import main

main()
