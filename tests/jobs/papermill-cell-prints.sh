#!/bin/bash
# A notebook's cell sleeps, and prints a new line each second.
#
# label: healthy
# kind: progressing
# load: busy
# pypi: papermill ipykernel
# timeout: 10

export MODE=healthy
python programs/make_notebook.py
exec papermill in.ipynb out.ipynb
