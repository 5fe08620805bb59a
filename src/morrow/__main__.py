from morrow.cli import main

main()
