import sys

from nano_npu.cli import main

sys.exit(main())
