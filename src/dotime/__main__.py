from dotime.cli import main

main(prog_name="dotime")
