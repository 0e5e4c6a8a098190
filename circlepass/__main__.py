from circlepass.cli import main

main(prog_name="circlepass")
