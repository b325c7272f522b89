from steerwrap.cli import main

main()
