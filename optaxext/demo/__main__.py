import sys

from optaxext.demo._cli import main

if __name__ == "__main__":
    sys.exit(main())
