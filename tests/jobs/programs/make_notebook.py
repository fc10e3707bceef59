import nbformat
import phase

POLLS = f"for step in range({phase.SILENCE:.0f}):\n    time.sleep(1)\n    print('step', step)"
BLOCKS = "def fetch():\n    return queue.Queue().get()\n\nfetch()"
sources = ["import queue, time", "print('loaded')", BLOCKS if phase.IS_HUNG else POLLS, "print('done')"]
kernel = {"name": "python3", "language": "python", "display_name": "Python"}
cells = [nbformat.v4.new_code_cell(source) for source in sources]
nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), "in.ipynb")
