import os
import sys

if __name__ == "__main__":
    # `-m` puts the user's folder first, where a module of theirs could stand in for one of ours.
    if sys.path[0] == os.getcwd():
        del sys.path[0]

    from dltrace.cli.main import main

    sys.exit(main())
