from lightning_fax._commands.main import main

if __name__ == "__main__":
    main()
