from tffs_emulator.cli import main

main(prog_name="tffs-emulator")
