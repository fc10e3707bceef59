#!/bin/bash
# A cell prints to its kernel's socket.
#
# label: healthy
# kind: computing
# load: busy
# needs: python3-ipykernel python3-nbclient

export IPYTHONDIR=$PWD/ipython JUPYTER_RUNTIME_DIR=$PWD/jupyter
exec python3 - <<'PY'
import nbformat, nbclient
cell = nbformat.v4.new_code_cell("import time\nfor i in range(28):\n    print('epoch', i, flush=True); t = time.time()\n    while time.time() < t + 0.5: sum(range(20_000))")
nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), kernel_name="python3").execute()
print("done")
PY
