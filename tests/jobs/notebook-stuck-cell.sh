#!/bin/bash
# A cell waits on a queue for ever, while the client polls its kernel.
#
# label: hung
# kind: silent
# cause: thread
# needs: python3-ipykernel python3-nbclient
# hangs-after: 20

export IPYTHONDIR=$PWD/ipython JUPYTER_RUNTIME_DIR=$PWD/jupyter
exec python3 - <<'PY'
import nbformat, nbclient
cell = nbformat.v4.new_code_cell("import queue\nopen('started', 'w').close()\nqueue.Queue().get()")
nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="python3").execute()
PY
