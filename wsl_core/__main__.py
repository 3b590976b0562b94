import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:  # A datasets/ in the working directory would shadow the package.
        del sys.path[0]

    from wsl_core.cli import program

    program("python -m wsl_core")
