import sys

from surefoot._cli import main

sys.exit(main())
