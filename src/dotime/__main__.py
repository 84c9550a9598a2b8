"""Run the command line as `python -m dotime`."""

from dotime.cli import main

main(prog_name="dotime")
