from actstore.cli import main

main()
