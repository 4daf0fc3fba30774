"""One module or package for each experiment. `registry.py` lists them."""
