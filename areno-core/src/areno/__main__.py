from areno.cli.main import main

main(prog_name="areno")
