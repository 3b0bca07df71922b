#!/usr/bin/env python
"""The ckpt command of a self-contained wheel, which replaces itself with the program inside the package.

auditwheel would add a script like this one, but that fails after `pip install --user`, and passes on the
signals that Python ignores.
"""

import os
import signal
import sys

for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)

# Importing the package to find it would take far longer than most commands do.
for folder in sys.path:
    if os.access(program := f"{folder}/ckpt/_bin/ckpt", os.X_OK):
        os.execv(program, sys.argv)
sys.exit(f"ckpt: {sys.executable} can't find the libckpt package. Install its wheel again.")
