import sys

from pyhookext.cli import main

sys.exit(main())
