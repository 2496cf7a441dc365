import sys

from everlearn.cli import main

sys.exit(main())
