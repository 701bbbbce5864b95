"""All that the paper's reader can take on trust: keys, evidence, grain, querying a service, logs and tables.

Nothing here imports a top-level module, and only aowkit.nn imports torch. So checking a verdict needs no torch.
"""

__version__ = "0.4.0"
