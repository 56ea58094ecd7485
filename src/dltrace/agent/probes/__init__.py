"""One file a probe. `agent/start.py` lists them."""
