from fp8_inductor.cli.commands import main

if __name__ == "__main__":
    main(prog_name="fp8-inductor")
