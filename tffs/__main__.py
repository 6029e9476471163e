from tffs.cli import main

main(prog_name="tffs")
