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

# Importing the package to find it would take far longer than most commands do. After pip's --target or
# --prefix it is not on the search path, but beside this script's folder.
prefix = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))  # noqa: PTH120
for folder in (prefix, "{}/lib/python{}.{}/site-packages".format(prefix, *sys.version_info), *sys.path):
    if os.access(program := f"{folder}/ckpt/_bin/ckpt", os.X_OK):
        os.execv(program, sys.argv)
sys.exit(f"ckpt: {sys.executable} can't find the libckpt package. Add it to PYTHONPATH, or install it again.")
