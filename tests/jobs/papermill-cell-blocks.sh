#!/bin/bash
# A notebook's third cell blocks.
#
# label: hung
# kind: silent
# cause: thread
# load: busy
# pypi: papermill ipykernel
# timeout: 10
# hangs-after: 20
# culprit: cell 3:2

export MODE=hung
python programs/make_notebook.py
exec papermill in.ipynb out.ipynb
