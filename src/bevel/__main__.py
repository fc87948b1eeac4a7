from bevel.cli import main

main()
